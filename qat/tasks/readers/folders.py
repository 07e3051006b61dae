"""Lists the files of a data set by class, and names those that it has to leave out."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from qat.support.errors import DataError
from qat.tasks.readers.names import nfc

ByClass = dict[str, list[Path]]

#: Notes, annotations and archives that come with data sets. Nobody takes them for samples.
_NOT_SAMPLES = frozenset(
    {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".html", ".db", ".ini", ".py", ".zip"}
)


@dataclass(frozen=True)
class Formats:
    """The file name endings of one kind of sample.

    Args:
        noun: What messages call the samples.
        common: The endings that every release has read.
        rare: Endings that the first release left out.
        unreadable: Endings of samples that need converting.
        convert_to: What to convert those to.
    """

    noun: str
    common: Sequence[str]
    rare: Sequence[str]
    unreadable: Sequence[str]
    convert_to: str


def _entries(folder: Path) -> list[Path]:
    """Leaves out what file managers, archives and notebooks leave behind."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")
    except OSError as error:
        raise DataError(f"{folder} cannot be listed ({error.strerror}). Check its permissions.") from None


def subfolders(folder: Path) -> list[Path]:
    """The folders in a folder, without hidden ones.

    Args:
        folder: The folder to look in.
    """
    return [path for path in _entries(folder) if path.is_dir()]


def some_of(paths: Sequence[Path]) -> str:
    """Names the first few paths and counts the others, for a message.

    Args:
        paths: One or more.
    """
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(map(str, paths[:3])) + more


def _walk(folder: Path, above: frozenset[Path], linked: bool = False) -> Iterator[tuple[Path, bool]]:
    """Yields (file, whether a link to a folder led to it)."""
    real = folder.resolve()
    # A link back up the tree would loop, and would bring in the other classes' files.
    if real in above:
        return
    above |= {real, *real.parents}
    for path in _entries(folder):
        if path.is_dir():
            yield from _walk(path, above, linked or path.is_symlink())
        else:
            yield path, linked


class Listing:
    """Finds the samples under folders.

    Args:
        formats: Which files are samples.
        first_release: Leave out the files that the first release did not see, since they would change its split.
    """

    def __init__(self, formats: Formats, first_release: bool) -> None:
        self.formats = formats
        self.first_release = first_release
        self._suffixes = {*formats.common, *(() if first_release else formats.rare)}
        self._left_out: dict[Path, None] = {}

    def files_under(self, folder: Path) -> list[Path]:
        """The samples at any depth, in order.

        Args:
            folder: The folder to look in.
        """
        files: list[Path] = []
        others: list[Path] = []
        above = frozenset(parent.resolve() for parent in Path(os.path.abspath(folder)).parents)
        for path, linked in _walk(folder, above):
            readable = path.suffix.lower() in self._suffixes and not (linked and self.first_release)
            (files if readable else others).append(path)
        if others:
            # A file beside a sample of the same name is its original, or its annotation.
            stems = {path.with_suffix("") for path in files}
            self._leave_out([path for path in others if path.with_suffix("") not in stems])
        return files

    def by_class_folder(self, folder: Path) -> ByClass:
        """The samples of each class folder that has some.

        Args:
            folder: The folder that holds the class folders.
        """
        found: ByClass = {}
        for each in subfolders(folder):
            if files := self.files_under(each):
                found.setdefault(each.name if self.first_release else nfc(each.name), []).extend(files)
        if not found:
            self.report_left_out()
            raise DataError(
                f"{folder} has no class folders with {self.formats.noun}. "
                "Lay it out as train/CLASS/FILE and val/CLASS/FILE."
            )
        if loose := [path for path in _entries(folder) if path.suffix.lower() in self._suffixes and path.is_file()]:
            warnings.warn(f"Left out, as they are in no class folder: {some_of(loose)}.", stacklevel=1)
        return found if self.first_release else dict(sorted(found.items()))

    def _leave_out(self, paths: list[Path]) -> None:
        self._left_out |= dict.fromkeys(path for path in paths if path.suffix.lower() not in _NOT_SAMPLES)

    def report_left_out(self) -> None:
        """Refuses the samples found so far that cannot be read, and warns of files that may be samples."""
        paths = list(self._left_out)
        unreadable = [path for path in paths if path.suffix.lower() in self.formats.unreadable]
        if unreadable and not self.first_release:
            raise DataError(
                f"These {self.formats.noun} are in a format that cannot be read: {some_of(unreadable)}. "
                f"Convert them to {self.formats.convert_to}, or move them away."
            )
        if paths:
            warnings.warn(f"Left out, as this run does not read them: {some_of(paths)}.", stacklevel=1)
