"""The user's own images: one folder per class."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from qat.support.errors import ConfigError, require_one_of
from qat.tasks.data import FolderData
from qat.tasks.readers.folders import Listing
from qat.tasks.readers.images import IMAGE_FORMATS, read_image
from qat.tasks.readers.layout import split_folders


class _Images(Dataset[tuple[Tensor, int]]):
    def __init__(
        self, samples: list[tuple[Path, int]], transform: Callable[[Any], Tensor], first_release: bool
    ) -> None:
        self.samples = samples
        self.transform = transform
        self.first_release = first_release

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return self.transform(read_image(path, self.first_release)), label


class ImageFolder(FolderData):
    """Images in class folders.

    Args:
        root: Holds train/ and val/, or the class folders themselves.
        image_size: The side of the square that the model gets.
        crop_share: The share of the shorter side that validation's centre crop keeps.
        smallest_crop: The least share of the area that training's random crop keeps.
        flip: Whether training mirrors half of the images.
        mean: Subtracted from red, green and blue, which run from 0 to 1.
        std: What they are then divided by.
        val_share: The share to hold out if there is no validation folder. It is 0.2 unless set.
        batch_size: Images per batch, on each device.
        num_workers: Processes that load batches.
        interpolation: How to resize: `bilinear`, `bicubic`, `nearest` or `lanczos`.
        squash: Whether validation resizes both sides to one length, instead of keeping the proportions.
    """

    in_channels = 3
    default_val_share = 0.2

    def __init__(
        self,
        root: str,
        image_size: int = 224,
        crop_share: float = 0.875,
        smallest_crop: float = 0.35,
        flip: bool = True,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
        val_share: float | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        interpolation: str = "bilinear",
        squash: bool = False,
    ) -> None:
        super().__init__(batch_size, num_workers, val_share)
        if image_size < 1 or not (0 < crop_share <= 1 and 0 < smallest_crop <= 1):
            raise ConfigError("data.image_size must be positive, and crop_share and smallest_crop within (0, 1].")
        if not {len(mean), len(std)} <= {1, 3} or min(std) <= 0:
            raise ConfigError("data.mean and data.std each need one or three numbers, and std's must be positive.")
        require_one_of("data.interpolation", interpolation, ("bilinear", "bicubic", "nearest", "lanczos"))
        self.root = Path(root).expanduser()
        self.image_size = image_size
        self.resize = round(image_size / crop_share)
        self.mean, self.std = list(mean), list(std)
        self.interpolation = interpolation
        self.squash = squash

        mode = v2.InterpolationMode(interpolation)
        crop = v2.RandomResizedCrop(image_size, (smallest_crop, 1.0), interpolation=mode)
        resize = v2.Resize((self.resize, self.resize) if squash else self.resize, interpolation=mode)
        finish = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(self.mean, self.std)]
        self.train_transform = v2.Compose([crop, v2.RandomHorizontalFlip(0.5 * flip), *finish])
        self.val_transform = v2.Compose([resize, v2.CenterCrop(image_size), *finish])

    def load(self) -> None:
        train_folder, val_folder = split_folders(self.root, "images", flat=False, first_release=self.first_release)
        listing = Listing(IMAGE_FORMATS, self.first_release)
        files = listing.by_class_folder(train_folder)
        held = None
        if val_folder is not None:
            self.refuse_unused("val_share", self.val_share, f"{val_folder} is the validation set")
            held = listing.by_class_folder(val_folder)
        listing.report_left_out()
        train, val = self.label_files(train_folder, files, held)
        self.train_set = _Images(train, self.train_transform, self.first_release)
        self.val_set = _Images(val, self.val_transform, self.first_release)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "resize_both_sides" if self.squash else "resize_shorter_side": self.resize,
            "interpolation": self.interpolation,
            "center_crop": self.image_size,
            "channels": "RGB",
            "transparency": "dropped" if self.first_release else "on white, or on black if the picture is light",
            "divide_by": 255,
            "mean": self.mean,
            "std": self.std,
        }
