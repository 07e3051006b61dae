"""`qat train`."""

import math
import os
import shlex
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.utilities.exceptions import SIGTERMException

from qat.callbacks.export import Int8Export
from qat.callbacks.resume import LastCheckpoint, Resumable
from qat.callbacks.training import QuantizationAwareTraining
from qat.cli import display, experiment, ranks, run_folder, stored, trainer
from qat.cli.record import BestCheckpoint, RunRecord
from qat.cli.schema import Config
from qat.config.schedule import Event
from qat.engine import checkpoints
from qat.engine.examples import Example
from qat.errors import ConfigError, QatError
from qat.export.pipeline import FailedCheck


def train(config: Config, values: dict[str, Any], import_paths: list[str]) -> None:
    trainer.check_settings(config.trainer)
    cluster, count = ranks.cluster(), trainer.local_ranks(config.trainer)
    if cluster is None and config.trainer.get("num_nodes", 1) > 1:
        raise ConfigError("Several nodes need a launcher. Start each with NNODES=N ./launch.sh, torchrun or srun.")
    with ExitStack() as held:

        def claim() -> Path:
            return held.enter_context(run_folder.claimed(config))

        if cluster is None:
            folder = claim()
        elif cluster.launcher == "qat":
            folder = Path(config.run_dir or "")
        else:
            environment = trainer.cluster_environment(cluster)
            os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
            # Kept until the end: under SLURM, rank 0 serves this store.
            store = next(torch.distributed.rendezvous("env://", cluster.rank, cluster.per_node * cluster.nodes))[0]
            folder = run_folder.agree(store, cluster.rank, claim)
        # The start is stored as a number, or resuming for more epochs would take the model back to float.
        schedule = {**values.get("schedule", {}), "quantize_at": _quantize_at(config)}
        values = {**values, "run_dir": str(folder), "schedule": schedule}
        stored.remember(values, import_paths)
        if cluster is None and count > 1:
            status = ranks.launch(count, {"values": values, "import_paths": import_paths})
            if status == 128 + signal.SIGTERM:
                sys.exit(status)
            if status:
                raise QatError(f"A rank stopped with exit status {status}. The run is in {folder}.")
        else:
            _fit(config, values, folder, cluster)


def _quantize_at(config: Config) -> float | None:
    schedule = config.schedule
    if schedule.quantize_at is not None or not schedule.float_share or any(e.fake_quant for e in schedule.events):
        return schedule.quantize_at
    if config.init_from or config.trainer.get("max_steps", -1) != -1:
        return 0
    share = math.floor(schedule.float_share * (config.trainer.get("max_epochs") or 0))
    before_freezes = [at - 1 for at in (schedule.freeze_bn_at, schedule.freeze_observers_at) if at is not None]
    return max(min([share, *before_freezes]), 0)


def _quantization(config: Config, modules: list[str], example: Example | None) -> QuantizationAwareTraining:
    return QuantizationAwareTraining(
        experiment.mapping_from(config.qconfig),
        **config.schedule.model_dump(exclude={"events", "float_share", "quantize_at"}),
        quantize_at=_quantize_at(config),
        events=[Event(**event.model_dump()) for event in config.schedule.events],
        distill=config.distill,
        modules=modules,
        example_inputs=example,
        target=config.qconfig.target,
    )


def _load_weights(config: Config, built: experiment.Experiment, resumed: Path | None) -> None:
    if resumed is not None:
        # Lightning loads it, and would answer a damaged or foreign one with a traceback.
        checkpoints.require_fit(built.module, checkpoints.split(checkpoints.read_checkpoint(resumed))[0])
    elif config.init_from:
        checkpoints.load_weights(built.model, checkpoints.split(checkpoints.read_checkpoint(config.init_from))[0])


def _fit(config: Config, values: dict[str, Any], folder: Path, cluster: ranks.Cluster | None) -> None:
    last = folder / "checkpoints" / "last.ckpt"
    resumed = last if config.resume and last.exists() else None
    seed_everything(config.seed, verbose=False)
    data = experiment.build_data(config)
    with FileLock(folder / ".data.lock"):  # One rank downloads, and the others find it done.
        facts = experiment.set_up(data)
    built = experiment.build_experiment(config, facts, with_weights=not (resumed or config.init_from))
    example = experiment.example_for(built, data)
    _load_weights(config, built, resumed)
    if config.compile:
        built.model.compile()

    record = RunRecord(values, folder, facts, example)
    export = Int8Export(folder / "export", config.export.format, **experiment.export_limits(config, built))
    callbacks: list[Callback] = [Resumable(config.seed)]
    if config.qconfig.quantizes:
        callbacks += [_quantization(config, built.modules, example), *[export] * config.export.enabled]
    monitor, mode = experiment.monitored(config, built)
    callbacks += [
        record,
        BestCheckpoint(last.parent, monitor, mode),
        LastCheckpoint(last, config.checkpoint_every_n_steps),
    ]
    loggers = trainer.build_loggers(config.logger, folder, record.run_id)
    lightning = trainer.build_trainer(config.trainer, cluster, callbacks, logger=loggers, default_root_dir=folder)
    status = 1
    try:
        lightning.fit(built.module, datamodule=data, ckpt_path=resumed, weights_only=True)
        status = 0
    except SIGTERMException:
        print(
            f"Stopped by SIGTERM. Carry on with: qat train run_dir={shlex.quote(str(folder))} resume=true",
            file=sys.stderr,
        )
        sys.exit(128 + signal.SIGTERM)
    except FailedCheck as error:
        display.show_report(error.report)
        raise FailedCheck(
            f"{error} The checkpoints are kept in {last.parent}. Train for longer or leave layers in float; to accept "
            "this model, run qat convert with a wider export.* limit.",
            error.report,
        ) from None
    finally:
        trainer.finish_loggers(loggers, status)
    if lightning.is_global_zero and export.report is not None:
        display.show_report(export.report, export.path)
    elif lightning.is_global_zero:
        display.show_metrics({"last epoch": {name: float(value) for name, value in lightning.callback_metrics.items()}})
        print(f"Checkpoints: {last.parent}")
