"""`qat convert`: exports a checkpoint, and checks the file."""

from qat.analysis.export_with_reports import Reporting, export_explained
from qat.cli import display
from qat.cli.commands.opening import open_checkpoint
from qat.cli.commands.output import checked_output_path
from qat.cli.config.job import Job
from qat.cli.config.schema import Config
from qat.exporting.report import Report


def convert(job: Job, config: Config) -> Report:
    path = checked_output_path(job, config)
    with open_checkpoint(job, config, needs_data=False) as opened:
        if opened.config.file_format != config.file_format:  # The checkpoint's plan is for another runtime.
            path = checked_output_path(job, opened.config)
        note = (opened.entries["calibration"] or {}).get("note")
        report, _ = export_explained(opened.export(), path, Reporting(opened.entries, [note] if note else []))
    return display.show_verdict(report, path)
