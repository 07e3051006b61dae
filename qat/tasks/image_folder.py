"""The user's own images: one folder per class."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from qat.errors import ConfigError, DataError, first_line, nearest
from qat.tasks.data import SplitData, held_out

_TRAIN_NAMES = ("train", "training")
_VAL_NAMES = ("val", "valid", "validation", "test")
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif"}


def _is_litter(name: str) -> bool:
    """What file managers, archives and notebooks leave behind."""
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_litter(path.name))


def _images_by_class(folder: Path) -> dict[str, list[Path]]:
    found = {}
    for subfolder in _subfolders(folder):
        files = (path for path in subfolder.rglob("*") if path.suffix.lower() in _SUFFIXES)
        if images := sorted(p for p in files if not any(map(_is_litter, p.parts[len(subfolder.parts) :]))):
            found[subfolder.name] = images
    if not found:
        raise DataError(
            f"{folder} has no class folders with images. Lay it out as train/CLASS/IMAGE and val/CLASS/IMAGE."
        )
    return found


class _Images(Dataset[tuple[Tensor, int]]):
    def __init__(self, samples: list[tuple[Path, int]], transform: Callable[[Any], Tensor]) -> None:
        self.samples, self.transform = samples, transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        try:
            with Image.open(path) as image:
                upright = ImageOps.exif_transpose(image)
                if upright.mode.startswith("I;16"):  # Converting would clip it to white.
                    upright = upright.convert("I").point(lambda value: value / 257)
                return self.transform(upright.convert("RGB")), label
        except (OSError, Image.DecompressionBombError) as error:
            raise DataError(f"{path} is not a readable image ({first_line(error)}). Remove or replace it.") from error


class ImageFolder(SplitData):
    """`root` holds train/ and val/, or the class folders themselves, of which `val_share` is then held out."""

    in_channels = 3

    def __init__(
        self,
        root: str,
        image_size: int = 224,
        crop_share: float = 0.875,
        smallest_crop: float = 0.35,
        flip: bool = True,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        val_share: float = 0.2,
        batch_size: int = 32,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        if image_size < 1 or not (0 < crop_share <= 1 and 0 < smallest_crop <= 1):
            raise ConfigError("data.image_size must be positive, and crop_share and smallest_crop within (0, 1].")
        self.root, self.val_share = Path(root).expanduser(), val_share
        self.image_size, self.resize = image_size, round(image_size / crop_share)
        self.mean, self.std = list(mean), list(std)
        finish = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(self.mean, self.std)]
        augment = [v2.RandomResizedCrop(image_size, (smallest_crop, 1.0)), v2.RandomHorizontalFlip(0.5 * flip)]
        self.train_transform = v2.Compose([*augment, *finish])
        self.val_transform = v2.Compose([v2.Resize(self.resize), v2.CenterCrop(image_size), *finish])

    def _samples(self, images: dict[str, list[Path]]) -> list[tuple[Path, int]]:
        """Labels follow the training classes, so a validation set may lack some, or spell them in another case."""
        labels = {name.casefold(): i for i, name in enumerate(self.classes)} | {
            n: i for i, n in enumerate(self.classes)
        }
        samples = []
        for name, paths in images.items():
            if (label := labels.get(name, labels.get(name.casefold()))) is None:
                raise DataError(f"The validation class {name!r} has no training images. {nearest(name, self.classes)}")
            samples += [(path, label) for path in paths]
        return samples

    def load(self) -> None:
        if not self.root.is_dir():
            raise DataError(f"data.root={self.root} is not a folder. Point it at your images.")
        splits = {folder.name.casefold(): folder for folder in _subfolders(self.root)}
        train_folder = next((splits[name] for name in _TRAIN_NAMES if name in splits), None)
        if train_folder is not None and not _subfolders(train_folder):
            train_folder = None  # A class of images that show trains.
        val_folder = next((splits[name] for name in _VAL_NAMES if name in splits and train_folder), None)
        images = _images_by_class(train_folder or self.root)
        self.classes = list(images)
        if len(self.classes) < 2:
            raise DataError(
                f"{self.root} has only the class {self.classes[0]!r}. Point data.root at the class folders."
            )
        train = self._samples(images)
        if val_folder is not None:
            val = self._samples(_images_by_class(val_folder))
        else:
            train, val = ([train[i] for i in part] for part in held_out([label for _, label in train], self.val_share))
        self.train_set, self.val_set = _Images(train, self.train_transform), _Images(val, self.val_transform)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "resize_shorter_side": self.resize,
            "center_crop": self.image_size,
            "channels": "RGB",
            "divide_by": 255,
            "mean": self.mean,
            "std": self.std,
        }
