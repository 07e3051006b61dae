"""An export together with its reports, which show the error layer by layer."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from qat.analysis.comparison import Comparison, compare_replica
from qat.analysis.history import History
from qat.analysis.page import MOST_RANGES, write_page
from qat.engine.simulation.simulation import simulation_of
from qat.exporting.destination import Destination, remove_report, report_files, require_ours, writing
from qat.exporting.pipeline import Export, write_and_check
from qat.exporting.report import Report
from qat.support.progress import stage


class Explained(NamedTuple):
    """The analysis of an export and the paths of its reports. Only rank 0 has this."""

    comparison: Comparison
    #: The widths over time of the ranges that changed most.
    widths: dict[str, list[float]]
    page: Path
    report_file: Path


class Reporting(NamedTuple):
    """What the reports hold besides the check's figures, and how they are named."""

    entries: dict[str, Any]
    notes: list[str]
    history: History | None = None
    #: Whether the folder is the export's own. The report is then always named `report`, and a failure gets one.
    own_folder: bool = False
    shows_progress: bool = True


def require_room(path: Path, own_folder: bool) -> None:
    """Raises now if the file or its reports could not be written at the end of the export."""
    with closing(Destination(path)) as destination:
        destination.report_stem(short=own_folder)
    if own_folder:
        require_ours(path.with_name("failed_report"))


def export_explained(job: Export, path: Path, reporting: Reporting) -> tuple[Report, Explained | None]:
    """Exports, checks and writes the reports. After a failed check, which is not raised, the file stays as it was.

    All of the job's ranks call this and get the report. The second result is rank 0's.
    """
    with ExitStack() as held:

        def claim() -> Destination:
            destination = held.enter_context(closing(Destination(path)))
            destination.report_stem(short=reporting.own_folder)
            return destination

        destination = job.ranks.on_first(claim)
        held.enter_context(stage("Exporting", outermost=reporting.shows_progress))
        report, example = write_and_check(job, path.name, destination)
        report.update(reporting.entries, notes=[*reporting.notes, *report.notes])

        def publish() -> Explained | None:
            assert destination is not None
            failed_stem = path.with_name("failed_report")
            if report.failures and not reporting.own_folder:
                return None
            simulation = simulation_of(job.replica)
            network, call = job.analysed(example)
            comparison = compare_replica(
                simulation, [call], in_depth=False, runtime_name=next(iter(report.runtimes)), network=network
            )
            names = [quantizer.name for quantizer in simulation.plan.quantizers]
            widths = reporting.history.ranges(names, MOST_RANGES) if reporting.history else {}
            stem = failed_stem if report.failures else destination.report_stem(short=reporting.own_folder)
            require_ours(stem)
            if not report.failures:
                destination.publish()
            if not report.failures and reporting.own_folder:
                remove_report(failed_stem)
            page, report_file = report_files(stem)
            with writing(report_file):
                report.save(report_file)
                write_page(page, report, comparison, reporting.history, widths)
            return Explained(comparison, widths, page, report_file)

        return report, job.ranks.on_first(publish)
