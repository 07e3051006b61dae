"""What the built-in data modules share."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from qat.errors import ConfigError


class SplitData(LightningDataModule):
    """A training and a validation set. Subclasses fill them in `load`."""

    train_set: Any = None
    val_set: Any = None
    classes: list[str]

    def __init__(self, batch_size: int, num_workers: int) -> None:
        super().__init__()
        if batch_size < 1 or num_workers < 0:
            raise ConfigError("data.batch_size must be 1 or more, and data.num_workers 0 or more.")
        self.batch_size, self.num_workers = batch_size, num_workers

    def load(self) -> None:
        raise NotImplementedError

    def preprocessing(self) -> dict[str, Any]:
        """What whoever serves the file must do to its input."""
        raise NotImplementedError

    def collate(self, samples: Any) -> Any:
        return torch.utils.data.default_collate(samples)

    def setup(self, stage: str) -> None:
        if self.train_set is None:
            self.load()

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def report_entries(self) -> dict[str, Any]:
        return {"classes": self.classes, "preprocessing": self.preprocessing()}

    def _loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            self.batch_size,
            collate_fn=self.collate,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            pin_memory=torch.cuda.is_available(),
            **options,
        )

    def train_dataloader(self) -> DataLoader[Any]:
        ranks = self.trainer.world_size if self.trainer else 1
        # A last batch of one sample would break BN, but a small data set needs every batch it has.
        return self._loader(self.train_set, shuffle=True, drop_last=len(self.train_set) >= self.batch_size * ranks)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val_set)


def held_out(labels: list[int], share: float) -> tuple[list[int], list[int]]:
    """Indices for training and validation: the same on every run, with each class in proportion."""
    if not 0 < share < 1:
        raise ConfigError(f"data.val_share={share} is not allowed. Use a value between 0 and 1.")
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tolist()
    order.sort(key=labels.__getitem__)
    count = max(round(len(order) * share), 1)
    chosen = {order[(2 * i + 1) * len(order) // (2 * count)] for i in range(count)}
    return [i for i in range(len(labels)) if i not in chosen], sorted(chosen)
