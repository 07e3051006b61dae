"""Where a command writes its model."""

from pathlib import Path

from qat.analysis.export_with_reports import require_room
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


def output_path(job: Job, config: Config) -> Path:
    """Each job of a sweep gets a folder of its own."""
    path = Path(config.output or f"model.{config.file_format}").resolve()
    return path if job.number is None or "output" in job.swept else path.parent / str(job.number) / path.name


def checked_output_path(job: Job, config: Config) -> Path:
    path = output_path(job, config)
    format_of(path).chosen(config.export.runtimes)
    if config.output is None:
        _require_replaceable(path)
    require_room(path, own_folder=False)
    return path
