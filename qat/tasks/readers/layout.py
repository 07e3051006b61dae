"""Tells the training and validation folders of a data set from its class folders."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from qat.support.errors import DataError
from qat.tasks.readers.folders import some_of, subfolders

_TRAIN_WORDS = ("train", "training")
#: In order of preference.
_VAL_WORDS = ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "test", "testing")
_FIRST_RELEASE_VAL_WORDS = ("val", "valid", "validation", "test")
#: What is added to those words without changing their meaning, as in `training_set` or `TestImages`.
_FILLER = re.compile(r"(set|data|dataset|images?|imgs?|audio|files|samples|split|dir|folder)$")


def _named(folders: list[Path], words: Sequence[str]) -> list[tuple[Path, list[str]]]:
    """The folders that have one of `words` in their name, best first, each with the other words of its name."""
    found = []
    for folder in folders:
        parts = [_FILLER.sub("", part) for part in re.findall(r"[^\W\d_]+", folder.name.casefold())]
        for rank, word in enumerate(words):
            if word in parts:
                others = [part for part in parts if part and part != word]
                found.append(((len(others), rank, len(folder.name)), folder, others))
    return [(folder, others) for _, folder, others in sorted(found)]


def _candidates(folders: list[Path]) -> tuple[Path | None, Path | None]:
    """`seg_train` beside `seg_test` is a split, but `steam_train` beside `blood_test` is a class."""
    trains = _named(folders, _TRAIN_WORDS)
    for train, others in trains:
        for val, val_others in _named(folders, _VAL_WORDS):
            if val_others == others and val != train:
                return train, val
    return next((train for train, others in trains if not others), None), None


def _first_release_candidates(folders: list[Path]) -> tuple[Path | None, Path | None]:
    by_name = {folder.name.casefold(): folder for folder in folders}
    train = next((by_name[word] for word in _TRAIN_WORDS if word in by_name), None)
    val = next((by_name[word] for word in _FIRST_RELEASE_VAL_WORDS if word in by_name), None)
    return train, val if train else None


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often gives `training_set/training_set/`."""
    inner = folder / folder.name
    return inner if subfolders(folder) == [inner] else folder


def _check_class_folders(root: Path, folders: list[Path]) -> None:
    inside = {folder: {each.name for each in subfolders(folder)} for folder in folders}
    for folder, others in _named(folders, _VAL_WORDS):
        if inside[folder] and not others:
            raise DataError(
                f"{folder} looks like a validation set, but {root} has no train folder. "
                "Move the training classes into train/, or rename it if it is a class."
            )
    if len(folders) > 1 and len(first := inside[folders[0]]) > 1 and all(names == first for names in inside.values()):
        warnings.warn(
            f"{some_of(folders)} are taken as the classes, though each holds the same subfolders. "
            "If they are a training and a validation set, rename them to train and val.",
            stacklevel=1,
        )


def split_folders(root: Path, noun: str, flat: bool, first_release: bool) -> tuple[Path, Path | None]:
    """The folder with the training samples, which may be `root` itself, and the validation folder if there is one.

    Args:
        root: The data set's folder.
        noun: What messages call the samples.
        flat: Whether a training folder may hold samples without class folders.
        first_release: Know only the names that the first release knew.
    """
    if not root.is_dir():
        raise DataError(f"data.root={root} is not a folder. Point it at your {noun}.")
    folders = subfolders(root)
    train, val = _first_release_candidates(folders) if first_release else _candidates(folders)
    if first_release:
        is_split = train and ((val or len(folders) == 1) if flat else subfolders(train))
        return (train, val) if train and is_split else (root, None)
    held_back = {folder for folder, _ in _named(folders, _VAL_WORDS)}
    others = [folder for folder in folders if folder != train and folder not in held_back]
    # Beside other classes, a folder called `train` that holds only samples is a class of trains.
    if train is None or not (subfolders(train) or (val and (flat or not others)) or len(folders) == 1):
        _check_class_folders(root, folders)
        return root, None
    if unused := others if val else [folder for folder in folders if folder != train]:
        warnings.warn(
            f"Left out, as they are neither the training nor the validation folder: {some_of(unused)}.", stacklevel=1
        )
    return _unwrapped(train), val and _unwrapped(val)
