"""What the command prints: progress for logs, and the closing tables."""

import re
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar

from qat.analysis.comparison import COLUMNS, Comparison, shown
from qat.exporting.pipeline import FailedCheck
from qat.exporting.report import Report
from qat.support.errors import printable
from qat.support.tables import table, table_of_metrics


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
        logged = {**trainer.progress_bar_metrics, **trainer.callback_metrics}
        # A metric that is logged per step and per epoch has three names.
        own = {
            name: float(value)
            for name, value in logged.items()
            if re.sub("_(step|epoch)$", "", name) not in logged.keys() - {name} and torch.as_tensor(value).numel() == 1
        }
        metrics = "  ".join(f"{printable(name)} {value:.4g}" for name, value in own.items())
        if trainer.is_global_zero:
            print(f"epoch {trainer.current_epoch}  {metrics}", flush=True)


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


def show_verdict(report: Report, path: Path | None = None) -> None:
    """Shows the report, and then raises if the check failed."""
    show_report(report, None if report.failures else path)
    if report.failures:
        raise FailedCheck(report)
