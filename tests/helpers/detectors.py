"""torchvision's detectors on a small backbone."""

from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign


class Backbone(nn.Module):
    out_channels = 32

    def __init__(self, levels=2):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, 32, 3, stride, 1), nn.BatchNorm2d(32), nn.ReLU())
            for width, stride in ((3, 8), (32, 2))[:levels]
        )
        self.pyramid = FeaturePyramidNetwork([32] * levels, 32)

    def forward(self, x):
        return self.pyramid({str(level): (x := stage(x)) for level, stage in enumerate(self.stages)})


def anchors(ratios=(0.5, 1.0)):
    return anchor_utils.AnchorGenerator(((16,), (32,)), (ratios,) * 2)


SIZES = {"min_size": 50, "max_size": 90}


def two_stage(kind=detection.FasterRCNN, **options):
    head = {
        "box_head": detection.faster_rcnn.TwoMLPHead(32 * 4, 32),
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 2, 2),
    }
    head["box_predictor"] = detection.faster_rcnn.FastRCNNPredictor(32, 3)
    few = {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 8, "box_batch_size_per_image": 16}
    return kind(Backbone(), rpn_anchor_generator=anchors(), **head, **few, **SIZES, **options)


def mask_rcnn():
    masks = {
        "mask_roi_pool": MultiScaleRoIAlign(["0"], 4, 2),
        "mask_head": detection.mask_rcnn.MaskRCNNHeads(32, [16], 1),
    }
    return two_stage(detection.MaskRCNN, mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(16, 16, 3), **masks)


def ssd():
    return detection.ssd.SSD(
        Backbone(), anchor_utils.DefaultBoxGenerator([[2], [2]]), (48, 48), 3,
        head=detection.ssd.SSDHead([32, 32], [4, 4], 3), detections_per_img=8, topk_candidates=20,
    )  # fmt: skip


def fcos():
    head = detection.fcos.FCOSHead(32, 1, 3, num_convs=1)
    return detection.FCOS(
        Backbone(), 3, anchor_generator=anchors((1.0,)), head=head, score_thresh=0.0, detections_per_img=8, **SIZES
    )
