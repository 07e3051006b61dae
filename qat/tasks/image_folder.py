"""The user's own images: one folder per class."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from qat.errors import ConfigError, DataError, first_line
from qat.tasks import folders
from qat.tasks.data import SplitData

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif"}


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

    def load(self) -> None:
        train_folder, val_folder = folders.split_folders(self.root, "images")
        if train_folder is not None and not folders.subfolders(train_folder):
            train_folder = val_folder = None  # A class of images that show trains.
        images = folders.by_class_folder(train_folder or self.root, _SUFFIXES, "images")
        held = None if val_folder is None else folders.by_class_folder(val_folder, _SUFFIXES, "images")
        self.classes, train, val = folders.labelled(images, held, self.val_share, self.root)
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
