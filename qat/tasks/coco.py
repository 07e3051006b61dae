"""The user's own images with boxes, in COCO's JSON format."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from qat.support.errors import DataError, nearest
from qat.support.examples import Example
from qat.tasks.data import SplitData
from qat.tasks.readers.coco import Picture, read_coco
from qat.tasks.readers.images import read_image

#: torchvision's detectors keep label 0 for it.
_BACKGROUND = "(background)"
Sample = tuple[Tensor, dict[str, Tensor]]


class _Pictures(Dataset[Sample]):
    def __init__(self, pictures: list[Picture], labels: dict[str, int], is_training: bool, flip: bool) -> None:
        self.pictures, self.labels, self.is_training, self.flip = pictures, labels, is_training, flip

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Sample:
        picture = self.pictures[index]
        image = read_image(picture.path)
        if any(listed not in (None, 0, size) for listed, size in zip(picture.size, image.size, strict=True)):
            raise DataError(
                f"{picture.path} is {image.size} when upright, and its annotation says {picture.size}, so its boxes "
                "would not fit. Use the image that was annotated, without an EXIF rotation."
            )
        # A crowd is no single object to learn. Scoring ignores what is found inside it.
        found = [box for box in picture.boxes if not (box.is_crowd and self.is_training)]
        pixels, boxes = to_tensor(image), torch.tensor([box.corners for box in found]).reshape(-1, 4)
        if self.flip and torch.rand(()) < 0.5:
            pixels, boxes[:, [0, 2]] = pixels.flip(-1), image.width - boxes[:, [2, 0]]
        labels = torch.tensor([self.labels[box.category] for box in found], dtype=torch.long)
        crowds = torch.tensor([box.is_crowd for box in found], dtype=torch.long)
        return pixels, {"boxes": boxes, "labels": labels, "iscrowd": crowds}


def _as_lists(samples: list[Sample]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    return [image for image, _ in samples], [target for _, target in samples]


class Coco(SplitData):
    """Images of any size with their boxes. The detector resizes and normalises them itself.

    Args:
        train: The annotation file for training.
        val: That for validation. Without it, some training images are held out.
        images: The folder that the file names start from. By default they are looked for around the annotation file.
        flip: Whether training mirrors half of the images.
        val_share: The share to hold out without `val`. It is 0.1 unless set.
        batch_size: Images per batch, on each device.
        num_workers: Processes that load batches.
    """

    collate = staticmethod(_as_lists)

    def __init__(
        self,
        train: str,
        val: str | None = None,
        images: str | None = None,
        flip: bool = True,
        val_share: float | None = None,
        batch_size: int = 8,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers, val_share)
        self.train = Path(train).expanduser()
        self.val, self.images = (Path(each).expanduser() if each else None for each in (val, images))
        self.flip = flip

    def load(self) -> None:
        categories, train = read_coco(self.train, self.images)
        labels = self.label_classes([_BACKGROUND, *categories], self.train)
        if self.val is None:
            train, val = self.hold_out(train, [0] * len(train), [picture.name for picture in train])
        else:
            self.refuse_unused("val_share", self.val_share, f"{self.val} is the validation set")
            val = read_coco(self.val, self.images)[1]
        for name in {box.category for picture in val for box in picture.boxes} - labels.keys():
            raise DataError(f"{self.val} has the category {name!r}, which training lacks. {nearest(name, labels)}")
        self.train_set, self.val_set = _Pictures(train, labels, True, self.flip), _Pictures(val, labels, False, False)

    def example(self) -> Example:
        return Example(([self.val_set[0][0]],), {})

    def preprocessing(self) -> dict[str, Any]:
        return {"channels": "RGB", "divide_by": 255, "boxes": "left, top, right, bottom, in the image's pixels"}
