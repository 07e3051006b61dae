"""The tables that the commands end with."""

from pathlib import Path

from qat.analysis.comparison import COLUMNS, Comparison, shown
from qat.exporting.pipeline import FailedCheck
from qat.exporting.report import Report
from qat.support.tables import table, table_of_metrics


def show_metrics(metrics: dict[str, dict[str, float]]) -> None:
    print(table_of_metrics(metrics))


def show_ranking(comparison: Comparison, most: int = 10) -> None:
    rows = {row.site: row for row in comparison.layers}
    keys = ("sensitivity", "weight_snr_db", "activation_snr_db")
    worst = ((name, *(shown(key, rows[name][key]) for key in keys)) for name in comparison.ranking[:most])
    print(table([COLUMNS[key] for key in keys], worst))


def show_report(report: Report, path: Path | None = None) -> None:
    print(report)
    if path is not None:
        print(f"Wrote and checked {path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}")


def show_verdict(report: Report, path: Path | None = None) -> Report:
    """Shows the report, and then raises if the check failed."""
    show_report(report, None if report.failures else path)
    if report.failures:
        raise FailedCheck(report)
    return report
