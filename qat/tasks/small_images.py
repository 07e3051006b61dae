"""Two small grayscale data sets that fit in memory: scikit-learn's digits, and Fashion-MNIST."""

import gzip
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from qat.support.errors import DataError, first_line
from qat.tasks.data import SplitData
from qat.tasks.splits import held_out


class Digits(SplitData):
    """1,797 handwritten digits of 8 x 8 pixels, from the UCI repository by way of scikit-learn.

    Args:
        batch_size: Images per batch, on each device.
        num_workers: Processes that load batches.
    """

    in_channels = 1

    def __init__(self, batch_size: int = 64, num_workers: int = 0) -> None:
        super().__init__(batch_size, num_workers)

    def load(self) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
        labels = torch.tensor(digits.target)
        self.label_classes([str(name) for name in digits.target_names], "scikit-learn's digits")
        self.train_set, self.val_set = (TensorDataset(images[i], labels[i]) for i in held_out(labels.tolist(), 0.25))

    def preprocessing(self) -> dict[str, Any]:
        return {"divide_by": 16}


class _Grayscale(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, images: Tensor, labels: Tensor, augment: bool) -> None:
        self.images, self.labels, self.augment = images, labels.long(), augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index]
        if self.augment:
            top, left, flip = torch.randint(6, (3,)).tolist()
            top, left = top % 3, left % 3
            image = F.pad(image, (1, 1, 1, 1))[top : top + len(image), left : left + len(image)]
            image = image.flip(1) if flip % 2 else image
        return image[None] / 255, self.labels[index]


def _read_idx(path: Path, reader: Callable[[str], Tensor]) -> Tensor:
    try:
        if path.suffix != ".gz":
            return reader(str(path))
        # torchvision reads only unpacked files, and the data's folder may be read-only.
        with tempfile.TemporaryDirectory() as folder:
            unpacked = Path(folder, path.stem)
            unpacked.write_bytes(gzip.decompress(path.read_bytes()))
            return reader(str(unpacked))
    except (OSError, EOFError, zlib.error, AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(
            f"{path} is not a whole IDX file ({first_line(error)}). Delete it or fetch it again."
        ) from error


class FashionMNIST(SplitData):
    """70,000 pictures of clothes, of 28 x 28 pixels.

    Args:
        root: Holds the four IDX files, gzipped or not.
        download: Whether torchvision may download them if they are not there.
        batch_size: Images per batch, on each device.
        num_workers: Processes that load batches.
    """

    in_channels = 1
    _FILES = tuple(f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1"))

    def __init__(self, root: str = "data", download: bool = True, batch_size: int = 128, num_workers: int = 0) -> None:
        super().__init__(batch_size, num_workers)
        self.root, self.download = Path(root).expanduser(), download

    def _find(self) -> list[Path]:
        folders = (self.root, self.root / "raw", self.root / "FashionMNIST" / "raw")
        places = [[folder / f"{name}{suffix}" for folder in folders for suffix in ("", ".gz")] for name in self._FILES]
        return [found for options in places if (found := next(filter(Path.is_file, options), None))]

    def prepare_data(self) -> None:
        if len(self._find()) < len(self._FILES) and self.download:
            from torchvision import datasets

            try:
                datasets.FashionMNIST(self.root, download=True)
            except (OSError, RuntimeError) as error:
                raise DataError(
                    f"Fashion-MNIST is not in {self.root}, and the download failed ({first_line(error)}). "
                    "Set data.root to a folder with its four IDX files."
                ) from error

    def load(self) -> None:
        from torchvision import datasets

        if len(files := self._find()) < len(self._FILES):
            raise DataError(
                f"{self.root} lacks some of {', '.join(self._FILES)}. Set data.root, or data.download=true."
            )
        train_images, val_images = (_read_idx(path, datasets.mnist.read_image_file) for path in files[::2])
        train_labels, val_labels = (_read_idx(path, datasets.mnist.read_label_file) for path in files[1::2])
        if (len(train_images), len(val_images)) != (len(train_labels), len(val_labels)):
            raise DataError(f"The IDX files in {self.root} do not hold one label per image. Fetch them again.")
        self.label_classes(datasets.FashionMNIST.classes, self.root)
        self.train_set = _Grayscale(train_images, train_labels, augment=True)
        self.val_set = _Grayscale(val_images, val_labels, augment=False)

    def preprocessing(self) -> dict[str, Any]:
        return {"divide_by": 255}
