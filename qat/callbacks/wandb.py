"""Sends the plan and the export's report to the trainer's loggers."""

from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch.loggers import Logger, WandbLogger

from qat.analysis.export_with_reports import Explained
from qat.analysis.history import History
from qat.engine.describe import COLUMNS, plan_rows
from qat.engine.simulation.simulation import Simulation
from qat.exporting.report import VARIANTS, Report


def _wandb(loggers: Sequence[Logger]) -> list[WandbLogger]:
    return [logger for logger in loggers if isinstance(logger, WandbLogger)]


def log_plan(loggers: Sequence[Logger], simulation: Simulation, step: int) -> None:
    for logger in _wandb(loggers):
        logger.log_table("qat/plan", list(COLUMNS), data=[list(row) for row in plan_rows(simulation)], step=step)


def log_analysis(loggers: Sequence[Logger], explained: Explained, history: History, step: int) -> None:
    comparison, widths, page, _ = explained
    for logger in _wandb(loggers):
        import wandb

        keys = list(comparison.layers[0])
        layers = wandb.Table(["op", *keys], [[i + 1, *row.values()] for i, row in enumerate(comparison.layers)])
        entries = {
            "analysis/layers": wandb.plot.line(layers, "op", "simulated_snr_db", title="Signal to noise by layer (dB)"),
            "analysis/report": wandb.Html(page.read_text("utf-8"), inject=False),
        }
        if widths:
            epochs = [point["epoch"] for point in history.points]
            series = wandb.plot.line_series(epochs, list(widths.values()), list(widths), "Ranges over time", "epoch")
            entries["analysis/ranges"] = series
        logger.log_metrics(entries, step=step)


def log_report(loggers: Sequence[Logger], report: Report, files: Sequence[Path], step: int) -> None:
    figures = {f"export/{v}/{name}": value for v in VARIANTS for name, value in report.metrics[v].items()}
    for kind in ("size_bytes", "latency_ms"):
        figures.update({f"export/{variant}/{kind}": value for variant, value in report[kind].items()})
    figures["export/relative_error"] = report.agreement["relative_error"]
    figures.update({f"export/float_share/{name}": share for name, share in (report.float_share or {}).items()})
    for logger in loggers:
        logger.log_metrics(figures, step=step)
    for logger in _wandb(loggers):
        import wandb

        rows = [list(row) for row in report.comparison()]
        logger.log_table("export/comparison", ["figure", *VARIANTS], data=rows, step=step)
        if files:
            artifact = wandb.Artifact(f"int8-{logger.experiment.id}", type="model")
            for file in files:
                artifact.add_file(str(file))
            logger.experiment.log_artifact(artifact)
