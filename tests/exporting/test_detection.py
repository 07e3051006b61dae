"""torchvision's detectors, unmodified and whole."""

import copy

import pytest
import torch
import transformers as hf
from detectors import fcos, mask_rcnn, ssd, two_stage
from nets import relative_error, sites
from torchvision.models.detection import roi_heads, transform
from torchvision.ops import batched_nms

import qat
from qat.exporting.agreement import Agreement
from qat.exporting.capture.detection import traceable_detection

pytestmark = pytest.mark.slow


def picture(height, width):
    return torch.rand(3, height, width, generator=torch.Generator().manual_seed(height))


def targets_for(pictures):
    box, label = torch.tensor([[4.0, 6.0, 30.0, 28.0]]), torch.tensor([1])
    return [{"boxes": box, "labels": label, "masks": (x[:1] > 0.5).byte()} for x in pictures]


@pytest.mark.parametrize("build", [ssd, mask_rcnn, fcos])
def test_a_detector_trains_on_targets_that_its_example_lacks_and_ships_whole(build):
    model, batch = build(), [picture(41, 57), picture(60, 44), picture(48, 48)]
    plain = copy.deepcopy(model).train()
    qat.prepare(model, qat.QConfig.static(), (batch[:1],)).train()
    losses = []
    for each in (plain, qat.set_phase(model, fake_quant=False)):
        torch.manual_seed(0)
        losses.append(sum(each(batch, targets_for(batch)).values()))
    assert torch.equal(*losses)
    optimizer = torch.optim.Adam(qat.set_phase(model, fake_quant=True).parameters(), 0.003)
    for _ in range(3):
        sum(model(batch, targets_for(batch)).values()).backward()
        optimizer.step()
    assert not [
        name for name, site in sites(model).items() if site.op in ("conv2d", "linear") and site.status != "int8"
    ]

    report = qat.export(model, "model.onnx", (batch[:2],))
    assert "NonMaxSuppression" in report.ops["float"]
    assert report.inputs == {"images.0": [3, "images.0_1", "images.0_2"]}
    # In float32, 49 * (50 / 49) is 50, and in float64 it is less. The last picture's long side limits its scale.
    others = [picture(49, 70), picture(47, 47), picture(30, 120)]
    for got, x in zip(qat.load("model.onnx")(others), others, strict=True):
        (expected,) = model.eval()([x])
        assert len(expected["boxes"]) == 8
        torch.testing.assert_close(got, expected, atol=0.02, rtol=1e-3)


def test_a_file_finds_no_box_where_the_model_finds_none():
    model, x = two_stage().eval(), [picture(41, 57)]
    qat.calibrate(qat.prepare(model, None, (x,)), [(x,)])
    model.rpn.score_thresh = 0.99
    qat.export(model, "model.onnx", (x,), dynamic_shapes=[None])
    (found,) = qat.load("model.onnx")(torch.stack(x))
    assert [tuple(each.shape) for each in found.values()] == [(0, 4), (0,), (0,)]


class DefinedHere(torch.nn.Module):
    """A model whose file imports `batched_nms` by name."""

    def forward(self, boxes, scores, classes):
        return batched_nms(boxes, scores, classes, 0.5)


def test_the_helpers_stand_ins_compute_what_torchvisions_do():
    corners = torch.rand(1500, 2) * 80 - 10
    boxes, scores = torch.cat((corners, corners + torch.rand(1500, 2) * 30), 1), torch.rand(1500)
    classes, masks, inside = torch.randint(4, (1500,)), torch.rand(30, 1, 14, 14), boxes[:30].clamp(0, 60)
    expected = batched_nms(boxes, scores, classes, 0.5), roi_heads.paste_masks_in_image(masks, inside, (61, 75))
    with traceable_detection(DefinedHere()):
        got = DefinedHere()(boxes, scores, classes), transform.paste_masks_in_image(masks, inside, (61, 75))
        assert batched_nms.__module__.startswith("qat")
    assert batched_nms.__module__.startswith("torchvision")
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)


def test_detections_agree_in_any_order_but_not_with_other_boxes_or_labels():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 20, 40, 40], [5, 30, 9, 50]])
    found = {"boxes": boxes, "scores": torch.tensor([0.9, 0.8, 0.05]), "labels": torch.tensor([1, 2, 1])}

    def passes(got):
        (agreement := Agreement(None)).add([got], [found], [found])
        return agreement.summary()["passed"]

    assert passes({name: x[:2].flip(0) for name, x in found.items()})
    assert not passes({**found, "boxes": boxes + 8})
    assert not passes({**found, "labels": found["labels"] + 1})
    assert not passes({name: x[:0] for name, x in found.items()})


def test_a_file_whose_suppression_is_wrong_fails_its_check(monkeypatch):
    from qat.exporting.onnx import nms

    model, x = ssd().eval(), [picture(41, 57)]
    qat.calibrate(qat.prepare(model, None, (x,)), [(x,)])
    monkeypatch.setattr(nms, "_nms", lambda dets, scores, iou_threshold, usual=nms._nms: usual(dets, scores, 0.1))
    with pytest.raises(qat.QatError, match="the float ops that give"):
        qat.export(model, "model.onnx", (x,), dynamic_shapes=[None])


def test_detr_trains_on_labels_that_its_example_lacks_and_ships():
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic", out_indices=[1])
    sizes = {"d_model": 32, "num_queries": 5, "num_labels": 3, "init_std": 0.2}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 32}
    model, x = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, **sizes)), torch.randn(2, 3, 32, 40)
    example = {"pixel_values": x, "pixel_mask": torch.ones(2, 32, 40, dtype=torch.long)}
    qat.calibrate(qat.prepare(model, None, example), [example]).train()
    labels = [{"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}] * 2
    model(**example, labels=labels).loss.backward()
    qat.export(model, "model.onnx", example)
    other = {"pixel_values": torch.randn(1, 3, 45, 28), "pixel_mask": torch.ones(1, 45, 28, dtype=torch.long)}
    assert relative_error(qat.load("model.onnx")(**other).pred_boxes, model.eval()(**other).pred_boxes) < 0.02
