"""Labelled files on disk: one folder per class, perhaps under train/ and val/."""

from collections.abc import Collection
from pathlib import Path

from qat.errors import DataError, nearest
from qat.tasks.data import held_out

_TRAIN_NAMES = ("train", "training")
_VAL_NAMES = ("val", "valid", "validation", "test")

#: (file, class index)
Samples = list[tuple[Path, int]]
ByClass = dict[str, list[Path]]


def _is_litter(name: str) -> bool:
    """What file managers, archives and notebooks leave behind."""
    return name.startswith(".") or name == "__MACOSX"


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_litter(path.name))


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.suffix.lower() in suffixes)
    return sorted(path for path in files if not any(map(_is_litter, path.parts[len(folder.parts) :])))


def by_class_folder(folder: Path, suffixes: Collection[str], noun: str) -> ByClass:
    found = {each.name: files for each in subfolders(folder) if (files := files_under(each, suffixes))}
    if not found:
        raise DataError(
            f"{folder} has no class folders with {noun}. Lay it out as train/CLASS/FILE and val/CLASS/FILE."
        )
    return found


def split_folders(root: Path, noun: str) -> tuple[Path | None, Path | None]:
    """The training and the validation folder under `root`, where it has them."""
    if not root.is_dir():
        raise DataError(f"data.root={root} is not a folder. Point it at your {noun}.")
    splits = {folder.name.casefold(): folder for folder in subfolders(root)}
    train = next((splits[name] for name in _TRAIN_NAMES if name in splits), None)
    return train, next((splits[name] for name in _VAL_NAMES if name in splits and train), None)


def labelled(train: ByClass, val: ByClass | None, val_share: float, root: Path) -> tuple[list[str], Samples, Samples]:
    """Labels follow the training classes, so a validation set may lack some, or spell them in another case."""
    classes = list(train)
    if len(classes) < 2:
        raise DataError(f"{root} has only the class {classes[0]!r}. Point data.root at the class folders.")
    labels = {name.casefold(): i for i, name in enumerate(classes)} | {name: i for i, name in enumerate(classes)}

    def samples(files: ByClass) -> Samples:
        for name in files:
            if name not in labels and name.casefold() not in labels:
                raise DataError(f"The validation class {name!r} has no training files. {nearest(name, classes)}")
        return [(path, labels.get(name, labels[name.casefold()])) for name, paths in files.items() for path in paths]

    everything = samples(train)
    if val is not None:
        return classes, everything, samples(val)
    kept, held = held_out([label for _, label in everything], val_share)
    return classes, [everything[i] for i in kept], [everything[i] for i in held]
