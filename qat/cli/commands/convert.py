"""`qat convert`: exports a checkpoint, and checks the file."""

from pathlib import Path

from qat.analysis.export_with_reports import Reporting, export_explained, require_room
from qat.cli import display
from qat.cli.commands.opening import open_checkpoint
from qat.cli.config.job import Job
from qat.cli.config.schema import Config
from qat.exporting.formats import format_of, load_file
from qat.support.errors import ExportError


def _require_replaceable(path: Path) -> None:
    """Refuses to overwrite a file at the default path unless it is one of our exports."""
    try:
        if path.exists():
            load_file(path, format_of(path).reference)
    except ExportError:
        raise ExportError(f"{path} is no export of ours, and would be overwritten. Add output=FILE.") from None


def _destination(config: Config) -> Path:
    path = Path(config.output or f"model.{config.file_format}").resolve()
    format_of(path).chosen(config.export.runtimes)
    if config.output is None:
        _require_replaceable(path)
    require_room(path, own_folder=False)
    return path


def convert(job: Job, config: Config) -> None:
    path = _destination(config)
    with open_checkpoint(job, config, needs_data=False) as opened:
        if opened.config.file_format != config.file_format:  # The checkpoint's plan is for another runtime.
            path = _destination(opened.config)
        note = (opened.entries["calibration"] or {}).get("note")
        report, _ = export_explained(opened.export(), path, Reporting(opened.entries, [note] if note else []))
    display.show_verdict(report, path)
