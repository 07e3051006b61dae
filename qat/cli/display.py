"""What the command prints: progress for logs, and the closing tables."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qat.analysis.comparison import COLUMNS, Comparison, shown
from qat.exporting.pipeline import FailedCheck
from qat.exporting.report import VARIANTS, Report
from qat.support.errors import printable


class LiveBar(RichProgressBar):
    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """Without the logger's version, to fit 80 columns."""
        metrics = super().get_metrics(trainer, pl_module)
        return {printable(name): value for name, value in metrics.items() if name != "v_num"}


class EpochLines(ProgressBar):
    """A line per epoch, for output that goes to a file, where a live bar would show nothing until the end."""

    def enable(self) -> None:
        """It prints on rank 0 only, whatever Lightning asks."""

    disable = enable

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = "  ".join(f"{printable(name)} {value:.4g}" for name, value in trainer.progress_bar_metrics.items())
        if trainer.is_global_zero:
            print(f"epoch {trainer.current_epoch}  {metrics}", flush=True)


def _cell(value: Any) -> Text:
    """Formats a table cell. It is a Text, so that brackets in a metric's name are not read as markup."""
    if isinstance(value, float):
        if abs(value) >= 100:
            return Text(f"{value:,.0f}")
        return Text(f"{value:.1f}" if abs(value) >= 10 else f"{value:.4f}")
    return Text("" if value is None else printable(str(value)))


def _show(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("", overflow="fold")
    for column in columns:
        table.add_column(column, justify="right")
    for row in rows:
        table.add_row(*map(_cell, row))
    Console().print(table)


def show_metrics(metrics: dict[str, dict[str, float]]) -> None:
    names = dict.fromkeys(name for column in metrics.values() for name in column)
    _show(list(metrics), ((name, *(column.get(name) for column in metrics.values())) for name in names))


def show_ranking(comparison: Comparison, most: int = 10) -> None:
    rows = {row.site: row for row in comparison.layers}
    keys = ("sensitivity", "weight_snr_db", "activation_snr_db")
    worst = ((name, *(shown(key, rows[name][key]) for key in keys)) for name in comparison.ranking[:most])
    _show([COLUMNS[key] for key in keys], worst)


def show_report(report: Report, path: Path | None = None) -> None:
    rows = report.comparison()
    if report.metrics["original"] in ({}, report.metrics["float"]):
        _show(VARIANTS[1:], ((what, *figures) for what, _, *figures in rows))
    else:
        _show(VARIANTS, rows)
        print("original: before quantization. float: the final weights with fake quantization off.")
    if on_all := (report.validation or {}).get("metrics"):
        print(f"On all {report.validation['samples']:,} validation samples:")
        show_metrics(on_all)
    agreement = report.agreement
    top1 = "" if agreement["top1"] is None else f", same top class on {agreement['top1']:.1%}"
    error, limit = agreement["relative_error"], agreement["tolerance"]
    agreeing = f"{report.steps['checked'] - len(report.steps['failing'])} of {report.steps['checked']} steps agree"
    print(f"Against the simulation: {agreeing}; relative error {error:.2g} (limit {limit:.2g}){top1}")
    if share := report.float_share:
        print(f"Left in float: {share['weights']:.1%} of the weights, and {share['arithmetic']:.1%} of the arithmetic")
    for each in report.conditions:
        print(printable(f"Only for inputs where {each['condition']}"))
    for kind in ("int8", "float"):
        print(f"In {kind}: {', '.join(f'{n} {op}' for op, n in report.ops[kind].items()) or 'nothing'}")
    if report.get("epoch") is not None:
        print(f"From epoch {report.epoch}, in {printable(report.checkpoint)}")
    if len(report.runtimes) > 1:
        print(f"Fastest runtime: {report.fastest_runtime}")
    for note in report.notes:
        print(f"Note: {printable(note)}")
    if path is not None:
        print(f"Wrote and checked {path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}")


def show_verdict(report: Report, path: Path | None = None) -> None:
    """Shows the report, and then raises if the check failed."""
    show_report(report, None if report.failures else path)
    if report.failures:
        raise FailedCheck(report)
