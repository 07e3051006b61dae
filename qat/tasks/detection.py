"""Trains one of torchvision's detectors, and scores it with COCO's mean average precision."""

from typing import Any

from torch import Tensor, nn

from qat.support.errors import ConfigError, first_line, require_one_of
from qat.tasks.libraries import optional_library, torchvision_state
from qat.tasks.task import Decay, MakeOptimizer, RecipeTask


def torchvision_detector(
    name: str, num_classes: int, pretrained: bool = True, options: dict[str, Any] | None = None
) -> nn.Module:
    """One of torchvision's detectors of boxes.

    Args:
        name: Its name, such as `ssdlite320_mobilenet_v3_large`.
        num_classes: With the background. The layers whose size depends on it start afresh.
        pretrained: Whether to load the default weights.
        options: More arguments for its constructor, such as `min_size`.
    """
    from torchvision import models

    names = (each for each in models.list_models(models.detection) if not each.startswith(("mask", "keypoint")))
    require_one_of("model.name", name, names)
    try:
        model = models.get_model(name, weights_backbone=None, num_classes=num_classes, **(options or {}))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name!r} cannot be built ({first_line(error)}). Check model.options.") from error
    if pretrained:
        loaded = torchvision_state(name, "DEFAULT")
        state = model.state_dict()  # Changed in place, to keep the layers' versions that it carries.
        state.update({key: x for key, x in loaded.items() if key in state and state[key].shape == x.shape})
        model.load_state_dict(state)
    return model


class Detection(RecipeTask):
    """A batch is a list of images and a list of their targets, as torchvision's detectors take them."""

    monitor = "val/map"

    def __init__(
        self, model: nn.Module, optimizer: MakeOptimizer, warmup_share: float = 0.05, lr_decay: Decay = "cosine"
    ) -> None:
        super().__init__(model, optimizer, warmup_share, lr_decay)
        optional_library("pycocotools", "detection")
        from torchmetrics.detection import MeanAveragePrecision

        self.average_precision = MeanAveragePrecision()
        self.average_precision.warn_on_many_detections = False

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, targets = batch
        loss: Any = sum(self.model(images, targets).values())
        self.log("train/loss", loss, prog_bar=True, batch_size=len(images))
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        # One at a time, as the file runs. A batch pads its images to one size, which moves their boxes a little.
        images, targets = batch
        found = [self.model([image])[0] for image in images]
        self.average_precision.update([{**each, "scores": each["scores"].float()} for each in found], targets)

    def on_validation_epoch_end(self) -> None:
        scores = self.average_precision.compute()  # Over all ranks.
        self.average_precision.reset()
        for name in ("map", "map_50"):
            self.log(f"val/{name}", scores[name].to(self.device), prog_bar=name == "map", sync_dist=True)
