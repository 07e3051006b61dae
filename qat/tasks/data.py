"""What the built-in data modules share: the loaders, and the classes and split that a checkpoint remembers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from qat.support.errors import CheckpointError, ConfigError, DataError, nearest
from qat.support.examples import Example
from qat.tasks import splits
from qat.tasks.readers.folders import ByClass
from qat.tasks.readers.names import folded, nfc

#: Version 1 is a run of the first release. It keeps the files, labels and split that it was trained with.
_STATE_VERSION = 2


class SplitData(LightningDataModule):
    """A training and a validation set. Subclasses fill them in `load`.

    Args:
        batch_size: Samples per batch, on each device.
        num_workers: Processes that load batches. With 0, the training process does.
        val_share: The share of the training data to hold out, if the user set one.
    """

    train_set: Any = None
    val_set: Any = None
    #: Names in label order.
    classes: list[str]
    default_val_share = 0.1
    #: Workers get a pickled copy. A bound method would take the data module and its Trainer along.
    collate: Callable[[Any], Any] = staticmethod(torch.utils.data.default_collate)

    def __init__(self, batch_size: int, num_workers: int, val_share: float | None = None) -> None:
        super().__init__()
        if batch_size < 1 or num_workers < 0:
            raise ConfigError("data.batch_size must be 1 or more, and data.num_workers 0 or more.")
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.val_share = val_share
        self.classes = []
        self._stored: dict[str, Any] = {"version": _STATE_VERSION}
        self._pinned: dict[str, bool] | None = None

    def load(self) -> None:
        """Sets `classes`, `train_set` and `val_set`."""
        raise NotImplementedError

    def preprocessing(self) -> dict[str, Any]:
        """What whoever serves the file must do to its input. It must not need the data on disk."""
        raise NotImplementedError

    def example(self) -> Example | None:
        """A call of the model on one sample, if that is not the first row of a batch's inputs."""
        return None

    def setup(self, stage: str) -> None:
        if self.train_set is None:
            self.load()

    def state_dict(self) -> dict[str, Any]:
        """The classes in label order, and the split's exceptions as hashes."""
        return {
            "version": self._stored["version"],
            "classes": list(self.classes) or None,
            "num_classes": self.num_classes,
            "pinned": copy.copy(self._pinned),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the labels and the split those of a stored run, before or after `setup`.

        Args:
            state_dict: What `state_dict` returned. For a run of the first release, whose checkpoints have none,
                `{"version": 1, "classes": NAMES_OR_NONE, "num_classes": N}`.
        """
        if state_dict.get("version") not in (1, _STATE_VERSION):
            raise CheckpointError(
                f"The checkpoint's data state has version {state_dict.get('version')!r}, which is unknown. Upgrade qat."
            )
        unchanged = state_dict in (self._stored, self.state_dict())
        self._stored = copy.deepcopy(dict(state_dict))
        if unchanged:
            return
        self.classes = list(self._stored.get("classes") or ())
        self._pinned = self._stored.get("pinned")
        if self.train_set is not None:
            self.train_set = self.val_set = None
            self.load()

    @property
    def first_release(self) -> bool:
        """Whether the data must be read as the first release read it."""
        return self._stored["version"] == 1

    @property
    def stored_classes(self) -> list[str]:
        """The classes that a checkpoint gave, or none."""
        return list(self._stored.get("classes") or ())

    @property
    def num_classes(self) -> int:
        return len(self.classes) or self._stored.get("num_classes") or 0

    @property
    def report_entries(self) -> dict[str, Any]:
        """What an export's report says about the data. It leaves out classes whose names are not known."""
        classes = {"classes": self.classes} if self.classes else {}
        return {**classes, "preprocessing": self.preprocessing()}

    def label_classes(self, found: Sequence[str], source: object) -> dict[str, int]:
        """Sets `classes`, and returns the label of each class that was found.

        Args:
            found: The training data's classes, in the order that a new run numbers them.
            source: The file or folder, for messages.
        """
        if stored := self.stored_classes:
            labels = {nfc(name): label for label, name in enumerate(stored)}
            labels |= {name: label for label, name in enumerate(stored)}
            if unknown := [name for name in found if nfc(name) not in labels]:
                raise DataError(
                    f"{source} has the class {unknown[0]!r}, which the checkpoint was not trained on. "
                    f"{nearest(unknown[0], stored)} Give it its old name, take it out, or train a new run."
                )
            return {name: labels.get(name, labels[nfc(name)]) for name in found}
        if (expected := self._stored.get("num_classes")) and expected != len(found):
            raise DataError(
                f"{source} has {len(found)} classes, and the checkpoint was trained on {expected}. "
                "Restore the classes that it was trained on, or train a new run."
            )
        if len(found) < 2:
            raise DataError(f"{source} has only the class {found[0]!r}. Point the recipe at two or more classes.")
        self.classes = list(found)
        return {name: label for label, name in enumerate(found)}

    def hold_out[Sample](
        self, samples: Sequence[Sample], labels: list[int], identities: Sequence[str]
    ) -> tuple[list[Sample], list[Sample]]:
        """Splits samples into those for training and those for validation.

        Args:
            samples: All of them.
            labels: Each one's class index.
            identities: What alone decides each one's side, such as its path under the root.
        """
        share = self.default_val_share if self.val_share is None else self.val_share
        if not 0 < share < 1:
            raise ConfigError(f"data.val_share={share} is not allowed. Use a value between 0 and 1.")
        if self.first_release:
            kept, held = splits.held_out(labels, share)
            return [samples[index] for index in kept], [samples[index] for index in held]
        fingerprints = [splits.fingerprint(identity) for identity in identities]
        if self._pinned is None:
            self._pinned = splits.pins_for(fingerprints, labels, share)
        train: list[Sample] = []
        val: list[Sample] = []
        for sample, fingerprint in zip(samples, fingerprints, strict=True):
            (val if splits.is_held_out(fingerprint, share, self._pinned) else train).append(sample)
        if not train or not val:
            raise DataError(
                f"None of the samples that this run {'held out' if train else 'trained on'} is left. "
                "Put them back, or give a validation set."
            )
        return train, val

    def refuse_unused(self, key: str, value: object, reason: str) -> None:
        """Refuses a setting that can have no effect. The first release ignored those, so its runs may have them.

        Args:
            key: The setting's name.
            value: Its value, which is None if it was not given.
            reason: Why it has no effect.
        """
        if value is not None and not self.first_release:
            raise ConfigError(f"data.{key} has no effect, because {reason}. Leave it out, or set data.{key}=null.")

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


class FolderData(SplitData):
    """Data whose samples are files."""

    def label_files(
        self, folder: Path, train: ByClass, val: ByClass | None
    ) -> tuple[list[tuple[Path, int]], list[tuple[Path, int]]]:
        """Returns (file, label) pairs for training and for validation.

        Args:
            folder: Where the training files are.
            train: The training files.
            val: The validation files, which may lack classes or spell them in another letter case. With None,
                some training files are held out.
        """
        labels = self.label_classes(list(train), folder)
        samples = [(path, labels[name]) for name, paths in train.items() for path in paths]
        if val is None:
            identities = [path.relative_to(folder).as_posix() for path, _ in samples]
            return self.hold_out(samples, [label for _, label in samples], identities)
        known = {spell(name): label for spell in (folded, nfc, str) for label, name in enumerate(self.classes)}
        held = []
        for name, paths in val.items():
            if (label := known.get(name, known.get(folded(name)))) is None:
                raise DataError(
                    f"The validation class {name!r} is not one of the training classes. {nearest(name, self.classes)} "
                    "Rename it, or take it out."
                )
            held += [(path, label) for path in paths]
        return samples, held
