"""The callback that ships the int8 model at the end of a fit."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from qat.analysis.explained import export_explained
from qat.analysis.history import History, phase_name
from qat.analysis.page import MOST_RANGES, write_page
from qat.callbacks import evaluation, loaders, strategies, tracking
from qat.callbacks.network import network_examples
from qat.callbacks.training import QuantizationAwareTraining
from qat.engine import checkpoints, state
from qat.engine.examples import Example
from qat.engine.replica import cpu_replica, switch_to_int8
from qat.engine.simulation import simulation_of, simulations_in
from qat.errors import ConfigError, ExportError
from qat.export.formats import format_of
from qat.export.pipeline import rehearse
from qat.export.report import Limits, Report


class Int8Export(Callback):
    """Writes `model.onnx` (or `.pt2`), `report.json` and `report.html`, from the best quantized checkpoint.

    The best is that of the ModelCheckpoint with a `monitor`; without one, the final weights are used.
    `limits` are those of `qat.export`, and their `monitor` defaults to that checkpoint's.
    """

    def __init__(self, directory: str | os.PathLike[str] = "export", format: str = "onnx", **limits: Any) -> None:
        self.directory, self.path, self.limits = Path(directory), Path(directory, f"model.{format}"), limits
        format_of(self.path).chosen(Limits.named(limits).runtimes)
        self.report: Report | None = None
        self._unsharded: LightningModule | None = None
        self._validated: set[str] = set()
        self.history = History()

    def _training(self, trainer: Trainer) -> QuantizationAwareTraining | None:
        return next((c for c in trainer.callbacks if isinstance(c, QuantizationAwareTraining)), None)  # type: ignore[attr-defined]

    def _network(self, trainer: Trainer, pl_module: LightningModule) -> tuple[str, Example]:
        if (training := self._training(trainer)) is not None:
            training.prepare(trainer, pl_module)
            assert training.example is not None
            return training.network, training.example
        if not (prepared := simulations_in(pl_module)):
            raise ConfigError("Int8Export has nothing to export. Add the QuantizationAwareTraining callback.")
        network = next(iter(prepared))
        return network, network_examples(pl_module, network, None, None)[0]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or not strategies.is_sharded(trainer):
            return
        if next(pl_module.parameters(), None) is None:
            raise ConfigError(
                "With FSDP2, Int8Export needs the layers before configure_model shards them. Build them in "
                "__init__ (the meta device will do), or export afterwards with qat.restore and qat.export."
            )
        self._network(trainer, pl_module)
        # A sharded module cannot be copied, so the copy to export is taken now.
        self._unsharded = cpu_replica(pl_module) if trainer.is_global_zero else None

    def _replica(self, pl_module: LightningModule) -> LightningModule:
        return cpu_replica(self._unsharded or pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        network, example = self._network(trainer, pl_module)
        self._inherited = {path for c in trainer.checkpoint_callbacks for path in getattr(c, "best_k_models", ())}
        self._inherited |= {getattr(c, "best_model_path", "") for c in trainer.checkpoint_callbacks}

        def prove_possible() -> None:
            rehearse(self._replica(pl_module), network, example, self.path)
            tracking.log_plan(trainer.loggers, simulation_of(pl_module), trainer.global_step)

        strategies.on_rank_zero(trainer, prove_possible)

    def _epochs_done(self, trainer: Trainer) -> float:
        return trainer.current_epoch + min(loaders.batches_done(trainer) / trainer.num_training_batches, 1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._simulation = simulation_of(pl_module)
        self._phases: Any = None
        if trainer.global_step == 0:
            self.history = History()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._simulation.phases is not self._phases:
            self._phases = self._simulation.phases
            self.history.enter(self._epochs_done(trainer), phase_name(self._simulation))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
        share = self._epochs_done(trainer) - trainer.current_epoch  # 0 if the epoch's length is not known.
        self.history.add(trainer.current_epoch + (share or 1), metrics, self._simulation)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self.history))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = History(**state_dict)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A checkpoint may follow a training metric, which the check has no value for."""
        self._validated |= trainer._logger_connector.metrics["callback"].keys()
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            Limits(**self.limits).require_monitor(self._validated)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(bar := trainer.progress_bar_callback, RichProgressBar):
            bar.teardown(trainer, pl_module, "fit")  # Two live displays cannot share the terminal.
        # Gathering sharded weights is a collective, so all ranks do it.
        final = strategies.gathered_state(pl_module) if strategies.is_sharded(trainer) else None
        try:
            self.report = strategies.on_rank_zero(trainer, lambda: self._export(trainer, pl_module, final))
        except Exception:
            if not trainer.checkpoint_callbacks:
                trainer.save_checkpoint(self.directory / "unexported.ckpt", weights_only=False)
            raise

    def _export(self, trainer: Trainer, pl_module: LightningModule, final: dict[str, Any] | None) -> Report:
        network, example = self._network(trainer, pl_module)
        replica = self._replica(pl_module)
        selector = next((c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint) and c.monitor), None)
        best = selector.best_model_path if selector and self._training(trainer) else ""
        if best or final:
            weights, _, stored = checkpoints.split(_read(best, best not in self._inherited) if best else final or {})
            replica.load_state_dict(weights, strict=pl_module.strict_loading)
            if not stored:
                raise ExportError(f"The best checkpoint, {best}, is a float one. Give ModelCheckpoint a new dirpath.")
            state.load(simulation_of(replica), stored)
            switch_to_int8(replica)

        limits, evaluate = dict(self.limits), None
        if trainer.enable_validation:
            source = trainer.fit_loop.epoch_loop.val_loop._data_source
            data = loaders.each_plain(type(source).dataloader(source), lambda one: loaders.for_evaluation(one, 0, 1))
            evaluate = functools.partial(evaluation.validate, loaders=data, datamodule=trainer.datamodule, like=trainer)  # type: ignore[attr-defined]
            if selector and selector.monitor in self._validated and "monitor" not in limits:
                limits.update(monitor=selector.monitor, higher_is_better=selector.mode == "max")
        path = self.path
        report, comparison, failure = export_explained(replica, network, path, example, Limits(**limits), evaluate)
        report["checkpoint"] = Path(best).name or None
        report.update(getattr(trainer.datamodule, "report_entries", {}))  # type: ignore[attr-defined]
        stem = self.directory / ("failed_report" if failure else "report")
        files = [path, stem.with_suffix(".json"), stem.with_suffix(".html")]
        widths = self.history.ranges([q.name for q in simulation_of(replica).plan.quantizers], MOST_RANGES)
        report.save(files[1])
        write_page(files[2], report, comparison, self.history, widths)
        tracking.log_analysis(trainer.loggers, comparison, self.history, widths, files[2], trainer.global_step)
        tracking.log_report(trainer.loggers, report, [] if failure else files, trainer.global_step)
        if failure:
            raise failure
        for suffix in (".json", ".html"):
            (self.directory / f"failed_report{suffix}").unlink(missing_ok=True)
        scores = (
            f"{name} {figures[0]:.4g} in float, {figures[2]:.4g} in int8" for name, *figures in report.comparison()
        )
        rank_zero_info(f"Wrote and checked {path}: {'; '.join(scores)}.")
        for note in report.notes:
            rank_zero_warn(note)
        return report


def _read(path: str, written_by_this_run: bool) -> dict[str, Any]:
    """Our own file may hold any hyperparameters. A path that came out of a loaded checkpoint gets no such trust."""
    if Path(path).is_dir():
        if not written_by_this_run:
            raise ExportError(
                f"The best checkpoint, {path}, is a folder of shards from an earlier run, and reading those can run "
                "code. Use ModelParallelStrategy(save_distributed_checkpoint=False)."
            )
        return _load_distributed_checkpoint(Path(path))
    if written_by_this_run:
        return torch.load(path, map_location="cpu", weights_only=False)
    return checkpoints.read_checkpoint(path)
