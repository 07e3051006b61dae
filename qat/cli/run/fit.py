"""What each rank of `qat train` does: builds the trainer, the data, the model and the callbacks, and fits."""

import shlex
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from qat.callbacks.export import Int8Export
from qat.callbacks.resume import LastCheckpoint, Resumable
from qat.callbacks.training import QuantizationAwareTraining
from qat.cli import display
from qat.cli.build import data as data_module
from qat.cli.build import experiment, trainer
from qat.cli.build.cluster import Cluster, limit_threads
from qat.cli.build.experiment import Experiment
from qat.cli.build.mapping import mapping_from
from qat.cli.config import resuming, stored
from qat.cli.config.job import Job
from qat.cli.config.schema import Config
from qat.cli.run import run_folder
from qat.cli.run.record import BestCheckpoint, RunRecord
from qat.config.schedule import Event
from qat.engine import checkpoints
from qat.exporting.pipeline import FailedCheck
from qat.support.errors import ConfigError, first_line
from qat.tasks.task import RecipeTask


def fit(job: Job, config: Config, folder: Path, cluster: Cluster | None) -> Any:
    limit_threads(cluster)
    resumed = run_folder.checkpoint_to_resume(folder) if config.resume else None
    checkpoint = checkpoints.read_checkpoint(resumed) if resumed else {}
    changed = _changes(job, config, checkpoint, resumed, cluster) if resumed else None

    last = LastCheckpoint(folder / "checkpoints" / "last.ckpt", config.checkpoint_every_n_steps)
    loggers = trainer.build_loggers(config.logger, folder, run_folder.run_id(folder))
    lightning = trainer.build_trainer(config.trainer, cluster, [last], logger=loggers, default_root_dir=folder)
    data = data_module.build_data(config, checkpoint, resumed)
    with ExitStack() as stack:
        with_weights = not (resumed or config.init_from)
        facts = {}
        if data is not None and data_module.model_needs_facts(config):
            data_module.set_up(data, lightning)
            stack.enter_context(data_module.already_set_up(data))
            facts = data_module.facts_of(data)
        built = experiment.build_experiment(job, config, facts, with_weights)
        _load_weights(config, built, checkpoint)
        del checkpoint
        if config.compile:
            built.model.compile()
        callbacks = _callbacks(job, config, folder, built, data, changed)
        lightning.callbacks[-1:-1] = callbacks  # type: ignore[attr-defined]
        _run(lightning, built, data, resumed, folder)

    export = next((callback for callback in callbacks if isinstance(callback, Int8Export)), None)
    if not lightning.is_global_zero:
        return None
    if export is not None and export.report is not None:
        display.show_report(export.report, export.path)
        return export.report
    metrics = {name: float(value) for name, value in lightning.callback_metrics.items()}
    display.show_metrics({"last epoch": metrics})
    print(f"Checkpoints: {last.path.parent}")
    return {"metrics": {"last epoch": metrics}}


def _changes(job: Job, config: Config, checkpoint: dict[str, Any], path: Path, cluster: Cluster | None) -> list[str]:
    """The keys in which this job differs from what the checkpoint was trained with. Raises if one must not."""
    before = stored.settings_of(checkpoint.get(stored.CHECKPOINT_KEY, {}).get("config"), path)
    now = stored.settings_of(stored.storable(job), path)
    now = {key: value for key, value in now.items() if key in before or key not in ("task", "optimizer")}
    changed = resuming.changed_keys(before, now)
    resuming.require_same_job(changed, job.swept)
    global_batch = checkpoint.get("callbacks", {}).get(Resumable.__name__, {}).get("global_batch")
    batch_size = (config.data or {}).get("batch_size")
    same_steps = isinstance(batch_size, int) and batch_size * (cluster.size if cluster else 1) == global_batch
    resuming.require_resumable(changed, now, keeps_global_batch=same_steps)
    if path.name != "last.ckpt":
        rank_zero_warn(f"There is no last.ckpt, so the run carries on from {path.name}.")
    return changed


def _load_weights(config: Config, built: Experiment, resumed: dict[str, Any]) -> None:
    if resumed:
        # Lightning loads it, and would answer a foreign one with a traceback.
        checkpoints.require_fit(built.module, checkpoints.split(resumed)[0])
    elif config.init_from:
        checkpoints.load_weights(built.model, checkpoints.split(checkpoints.read_checkpoint(config.init_from))[0])


def _callbacks(
    job: Job, config: Config, folder: Path, built: Experiment, data: LightningDataModule | None, changed: Any
) -> list[Callback]:
    settings = {key: value for key, value in stored.storable(job).items() if key not in built.unused}
    stored.remember(settings, job.import_paths)
    record = RunRecord(settings, folder, changed)
    quantization = _quantization(config, built.modules) if config.qconfig.quantizes else None

    def read_data() -> None:
        record.facts = data_module.facts_of(data)
        if quantization is not None and (example := data_module.example_for(built, data)) is not None:
            quantization.example_inputs = example
            record.keep_shapes_of(example)

    callbacks: list[Callback] = [data_module.OnceDataIsSetUp(read_data), Resumable(config.seed)]
    if changed and isinstance(built.module, RecipeTask) and type(built.module).__module__.startswith("qat."):
        callbacks.append(resuming.NewOptimizerSettings(config.optimizer, changed))
    elif changed:
        resuming.require_own_optimizer_unchanged(changed)
    callbacks += [record] if quantization is None else [quantization, record]
    if quantization is not None and config.export.enabled:
        limits = {**experiment.export_limits(job, config, built), "max_samples": experiment.max_samples(job, config)}
        callbacks.append(
            Int8Export(folder / "export", config.export.format, generate=bool(config.export.generate), **limits)
        )
    return [*callbacks, BestCheckpoint(folder / "checkpoints", *experiment.monitored(config, built))]


def _quantization(config: Config, modules: list[str]) -> QuantizationAwareTraining:
    return QuantizationAwareTraining(
        mapping_from(config.qconfig),
        **config.schedule.model_dump(exclude={"events", "float_share"}),
        events=[Event(**event.model_dump()) for event in config.schedule.events],
        distill=config.distill,
        modules=modules,
        runtime=config.qconfig.runtime,
        target=config.qconfig.target,
    )


def _run(lightning: Trainer, built: Experiment, data: Any, resumed: Path | None, folder: Path) -> None:
    status = 1
    try:
        lightning.fit(built.module, datamodule=data, ckpt_path=resumed, weights_only=True)
        status = 0
    except SIGTERMException:
        command = f"qat train run_dir={shlex.quote(str(folder))} resume=true"
        print(f"Stopped by SIGTERM. Carry on with: {command}", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
    except MisconfigurationException as error:
        raise ConfigError(f"Lightning refuses this run ({first_line(error)})") from None
    except FailedCheck as error:
        if lightning.is_global_zero:
            display.show_report(error.report)
        remedy = (
            f"The checkpoints are kept in {folder / 'checkpoints'}. Train for longer or leave layers in float; "
            f"to accept this model, run qat convert run_dir={shlex.quote(str(folder))} with that limit under export."
        )
        raise FailedCheck(error.report, remedy) from None
    finally:
        trainer.finish_loggers(lightning.loggers, status)
