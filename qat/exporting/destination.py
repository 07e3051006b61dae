"""Where an export goes. It never overwrites a foreign report, nor leaves a model beside a stale one."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from qat.exporting.formats import DATA_SUFFIX, FORMATS
from qat.support.errors import ExportError
from qat.support.files import exclusively, flush

_REPORT_SUFFIXES = (".html", ".json")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(f"{path} could not be written ({error}). Make room, or choose another place.") from error


def report_files(stem: Path) -> list[Path]:
    """The HTML page and the JSON file of a report. The JSON file shows whether both are ours."""
    return [stem.with_name(stem.name + suffix) for suffix in _REPORT_SUFFIXES]


def read_report(stem: Path) -> dict[str, Any] | None:
    """None if there is no such file, or if it is someone else's."""
    try:
        report = json.loads(report_files(stem)[1].read_bytes())
    except (OSError, ValueError):
        return None
    return report if isinstance(report, dict) and {"format_version", "size_bytes", "runtimes"} <= set(report) else None


def _subject(stem: Path) -> Path | None:
    """The model file that a report of ours is about."""
    if (report := read_report(stem)) is None:
        return None
    if "file" in report:
        return stem.with_name(report["file"])
    # Older reports do not name their file.
    suffix = next(each.suffix for each in FORMATS if set(each.runtimes) & set(report["runtimes"]))
    return stem.with_name((stem.name.removesuffix(".report") if stem.name != "report" else "model") + suffix)


def _stems(path: Path) -> list[Path]:
    """The names that a file's reports may have, the shortest first."""
    names = [*["report"] * (path.stem == "model"), f"{path.stem}.report", f"{path.name}.report"]
    return [path.with_name(name) for name in names]


def report_of(path: Path) -> dict[str, Any] | None:
    return next((read_report(stem) for stem in _stems(path) if _subject(stem) == path), None)


class Destination:
    """A path that this process alone may export to, until `close`.

    The file is written to `scratch` and checked there. `publish` then moves it into place, with the files that were
    written beside it, such as external data or an encoder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        # A fixed name, so that what a killed process left behind is reused and does not pile up.
        self.scratch = path.with_name(f".{path.name}.partial") / path.name
        self._held = ExitStack()
        with writing(path):
            try:
                self._held.enter_context(exclusively(path))
            except Timeout:
                raise ExportError(f"Another export is writing {path}. Wait for it, or choose another path.") from None
            shutil.rmtree(self.scratch.parent, ignore_errors=True)
            self.scratch.parent.mkdir()
        self._held.callback(shutil.rmtree, self.scratch.parent, ignore_errors=True)

    def close(self) -> None:
        self._held.close()

    def report_stem(self, short: bool) -> Path:
        """The first name that no other model's report has. Without `short` it is `report` only for `model.onnx`."""
        stems = [stem for stem in _stems(self.path) if stem.name != "report" or short or self.path.suffix == ".onnx"]
        for stem in stems:
            require_ours(stem)
            subject = _subject(stem)
            if subject is None or subject == self.path or not subject.exists():
                return stem
        raise ExportError(f"{stems[-1]}.json is the report of another model. Move it, or export to another folder.")

    def publish(self) -> None:
        """Moves the checked file into place, and removes the reports of the file that it replaces."""
        with writing(self.path):
            beside = [each for each in self.scratch.parent.iterdir() if each != self.scratch]
            for file in (self.scratch, *beside):
                flush(file)
            for stem in _stems(self.path):
                if _subject(stem) == self.path:
                    remove_report(stem)
            data = self.path.with_name(self.path.name + DATA_SUFFIX)
            is_orphaned = data.exists() and self.path.exists() and data.name.encode() in self.path.read_bytes()
            if beside:
                self.path.unlink(missing_ok=True)  # After a crash, the old file must not run with the new ones.
            if is_orphaned:
                data.unlink()
            for file in (*beside, self.scratch):
                file.replace(self.path.with_name(file.name))


def require_ours(stem: Path) -> None:
    existing = [file for file in report_files(stem) if file.exists()]
    if existing and read_report(stem) is None:
        raise ExportError(
            f"{existing[-1]} is no report of an export, and would be overwritten. Move it, or export to another folder."
        )


def remove_report(stem: Path) -> None:
    if read_report(stem) is not None:
        for file in report_files(stem):
            file.unlink(missing_ok=True)
