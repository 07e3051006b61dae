"""The callback that exports and checks the int8 model at the end of a fit."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from qat.analysis.export_with_reports import Explained, Reporting, export_explained, require_room
from qat.analysis.history import History, phase_name
from qat.callbacks import wandb
from qat.callbacks.best import Provenance, read_best, selector_of
from qat.callbacks.internals import strategies
from qat.callbacks.internals import trainer as internals
from qat.callbacks.network import network_examples
from qat.callbacks.training import QuantizationAwareTraining
from qat.callbacks.validation import MAX_SAMPLES, Original, Validation, require_sample_limit
from qat.config.limits import Limits
from qat.config.runtimes import RUNTIMES
from qat.engine import checkpoints, stored_state
from qat.engine.copies import cpu_replica, device_replica, switch_to_int8, weightless_replica
from qat.engine.simulation.simulation import simulation_of, simulations_in
from qat.exporting.formats import format_of
from qat.exporting.pipeline import Export, FailedCheck, Interface, rehearse
from qat.exporting.report import SIZE, Report
from qat.support.distributed import ALONE, Ranks
from qat.support.errors import ConfigError, ExportError, ReportNote, first_line, printable
from qat.support.examples import Example
from qat.support.preserve import keeping_random_state
from qat.support.progress import stage
from qat.support.pytree import map_tensors
from qat.support.tables import size_in_words


class Int8Export(Callback):
    """A Lightning callback that writes `model.onnx` (or another format), `report.json` and `report.html` after the fit.

    It exports the best quantized checkpoint of the ModelCheckpoint that has a `monitor`, or else the final weights. The
    module's own `validation_step` scores the file. A failed check raises, and after a passed one `report` holds the
    `Report`. A trial export before the first epoch catches a model that cannot be exported. Trained weights are
    scored just before the first quantized step, and the file is held to that score.

    Args:
        directory: Where the files go.
        format: `onnx`, `pt2`, `tflite` or `pte`. The default is that of the runtime that the module is prepared for.
        max_samples: The file runs on the CPU, on at most this many validation samples. None takes them all.
        dynamic_shapes: The axes to leave free, as in `qat.export`.
        generate: Whether to write one step of generation with its KV cache, as in `qat.export`.
        **limits: The limits that `qat.export` takes. `monitor` defaults to that of the ModelCheckpoint, or else to
            what validation logs.

    Example:
        >>> export = qat.Int8Export("export")
        >>> L.Trainer(max_epochs=6, callbacks=[qat.QuantizationAwareTraining(), export]).fit(module, datamodule)
        >>> export.report.passed
        True
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] = "export",
        format: str | None = None,
        *,
        max_samples: int | None = MAX_SAMPLES,
        dynamic_shapes: Any = None,
        generate: bool = False,
        **limits: Any,
    ) -> None:
        self.directory, self.path = Path(directory), Path(directory, f"model.{format or 'onnx'}")
        self.format, self.interface = format, Interface(dynamic_shapes=dynamic_shapes, generate=generate)
        self.interface.require_possible(self.path)
        self.limits, self.max_samples = limits, max_samples
        runtimes = Limits.named(limits).runtimes
        if format is not None:
            format_of(self.path).chosen(runtimes)
        require_sample_limit(max_samples)
        self.report: Report | None = None
        self.history = History()
        self._unsharded: LightningModule | None = None
        self._provenance: Provenance | None = None
        self._validated: set[str] = set()
        self._original: Original = []
        self._notes: list[str] = []

    def _training(self, trainer: Trainer) -> QuantizationAwareTraining | None:
        return next((c for c in trainer.callbacks if isinstance(c, QuantizationAwareTraining)), None)  # type: ignore[attr-defined]

    def _network(self, trainer: Trainer, pl_module: LightningModule) -> tuple[str, Example]:
        if (training := self._training(trainer)) is not None:
            training.prepare(trainer, pl_module)
            assert training.example is not None
            return training.network, training.example.for_fp32_copy_of(pl_module)
        if not (prepared := simulations_in(pl_module)):
            raise ConfigError("Int8Export has nothing to export. Add the QuantizationAwareTraining callback.")
        network = next(iter(prepared))
        return network, network_examples(pl_module, network, None, None)[0].for_fp32_copy_of(pl_module)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unsharded = None
        if stage != "fit" or not strategies.is_sharded(trainer):
            return
        if next(pl_module.parameters(), None) is None:
            raise ConfigError(
                "With FSDP2, Int8Export needs the layers before configure_model shards them. Build them in "
                "__init__ (the meta device will do), or export afterwards with qat.restore and qat.export."
            )
        self._network(trainer, pl_module)
        # A sharded module cannot be copied, so the copy to export is taken now.
        self._unsharded = weightless_replica(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        network, example = self._network(trainer, pl_module)
        self._provenance = None
        if self.format is None:
            self.path = self.path.with_suffix(RUNTIMES[simulation_of(pl_module).plan.runtime].suffix)
            format_of(self.path).chosen(Limits.named(self.limits).runtimes)
        if not trainer.enable_validation:
            Limits.named(self.limits).require_no_metric("this fit has no validation. Give it some, or use max_error=")

        def prove_possible() -> None:
            require_room(self.path, own_folder=True)
            replica = cpu_replica(self._unsharded or pl_module)
            with stage("Trying the export", outermost=trainer.progress_bar_callback is not None):
                rehearse(
                    Export(replica, network, example, Limits.named(self.limits), interface=self.interface), self.path
                )
            wandb.log_plan(trainer.loggers, simulation_of(pl_module), trainer.global_step)

        _ranks(trainer).on_first(prove_possible)

    def _epochs_done(self, trainer: Trainer) -> float:
        return trainer.current_epoch + min(internals.batches_done(trainer) / trainer.num_training_batches, 1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._simulation = simulation_of(pl_module)
        self._provenance = Provenance(trainer)
        self._phases: Any = None
        if trainer.global_step == 0:
            self.history = History()
        if not self._simulation.original.was_trained:
            self._original, self._notes = [], []  # It may be that of an earlier fit.
        if (training := self._training(trainer)) is not None and trainer.enable_validation:
            training.before_quantizing = self._score_original

    def _validation(self, trainer: Trainer) -> Validation:
        return Validation(internals.validation_loaders(trainer), trainer.datamodule, trainer)  # type: ignore[attr-defined]

    def _score_original(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """It runs on a copy and leaves the random state alone, so the fit goes on as it would without."""
        with keeping_random_state(pl_module):
            on_cpu = trainer.strategy.root_device.type == "cpu"
            copy = self._replica(pl_module, self._shipped_checkpoint(trainer, pl_module, ""), on_cpu)
            try:
                self._original = self._validation(trainer).score_original(copy, self.max_samples)
            except ExportError as error:  # Validation may rely on what a first training step leaves behind.
                cause = first_line(error.__cause__ or error)
                self._notes = [f"There is no score from before quantization, since validation failed then ({cause})."]
                rank_zero_warn(printable(self._notes[0]), category=ReportNote)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._simulation.phases is not self._phases:
            self._phases = self._simulation.phases
            self.history.enter(self._epochs_done(trainer), phase_name(self._simulation))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
        share = self._epochs_done(trainer) - trainer.current_epoch  # 0 if the epoch's length is not known.
        self.history.add(trainer.current_epoch + (share or 1), metrics, self._simulation)

    def state_dict(self) -> dict[str, Any]:
        return {**vars(self.history), "original": self._original}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = dict(state_dict)
        self._original = state_dict.pop("original", [])
        self.history = History(**state_dict)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Notes what validation logs. A checkpoint may monitor a training metric, which the check cannot compute."""
        self._validated |= internals.current_metric_names(trainer)
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._limits(trainer).judged(self._validated, {})

    def _limits(self, trainer: Trainer) -> Limits:
        limits, selector = Limits.named(self.limits), selector_of(trainer)
        if selector and selector.monitor in self._validated and limits.monitor is None:
            return replace(limits, monitor=selector.monitor)
        return limits

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(bar := trainer.progress_bar_callback, RichProgressBar):
            bar.teardown(trainer, pl_module, "fit")  # Two live displays cannot share the terminal.
        saved = (getattr(each, "best_model_path", "") for each in (selector_of(trainer), *trainer.checkpoint_callbacks))
        kept = _ranks(trainer).share(next(filter(None, saved), ""))
        try:
            self._export(trainer, pl_module)
        except Exception as error:
            if not kept:
                trainer.save_checkpoint(kept := str(self.directory / "unexported.ckpt"), weights_only=False)
            if isinstance(error, FailedCheck):
                remedy = f"The model is kept in {kept}. To accept it, open that with qat.restore, and call qat.export."
                raise FailedCheck(error.report, remedy) from None
            raise

    def _export(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """All ranks run this. Rank 0 writes, and all score the result on their share of the validation data."""
        ranks, training = _ranks(trainer), self._training(trainer)
        network, example = self._network(trainer, pl_module)
        selector = selector_of(trainer)
        best = ranks.share(selector.best_model_path if selector and training else "")
        checkpoint = self._shipped_checkpoint(trainer, pl_module, best)
        replica = ranks.on_each(lambda: self._replica(pl_module, checkpoint, on_cpu=True))

        task = None
        if trainer.enable_validation:
            on_device = functools.partial(self._replica, pl_module, checkpoint, on_cpu=False)
            make_copy = None if trainer.strategy.root_device.type == "cpu" else on_device
            task = self._validation(trainer).task(self.max_samples, self._original, make_copy)
        job = Export(replica, network, example, ranks.share(self._limits(trainer)), task, ranks, self.interface)

        calibration = training.calibration if training else None
        entries = {"checkpoint": Path(best).name or None, "calibration": calibration}
        entries["epoch"] = checkpoint["epoch"] if checkpoint and best else None
        entries.update(getattr(trainer.datamodule, "report_entries", {}))  # type: ignore[attr-defined]
        notes = [calibration["note"]] if calibration and calibration["note"] else []
        notes += self._notes
        reporting = Reporting(entries, notes, self.history, True, trainer.progress_bar_callback is not None)
        report, explained = export_explained(job, self.path, reporting)
        ranks.on_first(lambda: self._announce(trainer, report, explained))
        if report.failures:
            raise FailedCheck(report)
        self.report = report

    def _shipped_checkpoint(self, trainer: Trainer, pl_module: LightningModule, best: str) -> dict[str, Any] | None:
        """Gives every rank the best checkpoint, or else rank 0's final state. None means the module as it is."""
        ranks, sharded = _ranks(trainer), strategies.is_sharded(trainer)
        if not (best or sharded or ranks.count > 1):
            return None
        # Gathering sharded weights is a collective, so all ranks do it.
        gathered = strategies.gathered_state(pl_module) if sharded and not best else None

        def read() -> dict[str, Any]:
            if not best:
                return map_tensors(torch.Tensor.cpu, gathered or pl_module.state_dict())
            checkpoint = read_best(best, is_own=self._provenance is not None and self._provenance.is_own(best))
            if checkpoints.KEY not in checkpoint:
                raise ExportError(f"The best checkpoint, {best}, is a float one. Give ModelCheckpoint a new dirpath.")
            return {key: value for key, value in checkpoint.items() if key != "optimizer_states"}

        return ranks.share(ranks.on_first(read))

    def _replica(self, pl_module: LightningModule, checkpoint: dict[str, Any] | None, on_cpu: bool) -> LightningModule:
        """Copies the module and loads the checkpoint into the copy.

        Without `on_cpu`, tensors in plain attributes, such as class weights, stay on the training device.
        """
        source = self._copyable(pl_module)
        replica = cpu_replica(source) if on_cpu else device_replica(source).float()
        if checkpoint is not None:
            replica.trainer = pl_module.trainer
            checkpoints.run_load_hook(replica, checkpoint)
            weights, _, stored = checkpoints.split(checkpoint)
            checkpoints.load_into(replica, weights, strict=pl_module.strict_loading)
            stored_state.load(simulation_of(replica), stored)
            switch_to_int8(replica)
        return replica

    def _copyable(self, pl_module: LightningModule) -> LightningModule:
        """The module itself, or under FSDP2 its unsharded copy, with the module's current public attributes."""
        if self._unsharded is None:
            return pl_module
        added = {name: value for name, value in vars(pl_module).items() if not (name[0] == "_" or callable(value))}
        vars(self._unsharded).update(added)
        return self._unsharded

    def _announce(self, trainer: Trainer, report: Report, explained: Explained | None) -> None:
        assert explained is not None
        files = (
            [] if report.failures else [*map(self.path.with_name, report.files), explained.report_file, explained.page]
        )
        wandb.log_analysis(trainer.loggers, explained, self.history, trainer.global_step)
        wandb.log_report(trainer.loggers, report, files, trainer.global_step)
        if report.failures:
            return
        scores = (
            f"{name} {plain:.4g} in float, {int8:.4g} in int8"
            if original is None
            else f"{name} {original:.4g} before quantization, {int8:.4g} in int8"
            for name, original, plain, _, int8 in report.comparison()
            if name != SIZE
        )
        size = size_in_words(report.size_bytes["int8"])
        rank_zero_info(printable(f"Wrote and checked {self.path} ({size}): {'; '.join(scores)}."))
        for note in report.notes:
            rank_zero_warn(printable(note), category=ReportNote)


def _ranks(trainer: Trainer) -> Ranks:
    return Ranks.all() if trainer.world_size > 1 else ALONE
