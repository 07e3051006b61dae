"""`qat train`: claims the run's folder, settles the config, and starts the ranks."""

import dataclasses
import functools
import math
import os
import signal
import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from qat.cli.build import trainer
from qat.cli.build.cluster import Cluster, detect_cluster, local_ranks
from qat.cli.config import stored
from qat.cli.config.job import Job
from qat.cli.config.schema import Config, validated
from qat.cli.process import reporting_errors, silence_libraries
from qat.cli.run import ranks, run_folder
from qat.cli.run.fit import fit
from qat.exporting.destination import read_report
from qat.support.errors import ConfigError, QatError, first_line
from qat.tasks.defaults import completed

#: srun starts all its tasks at once, but each may take minutes to import torch from a shared file system.
_MEETING_TIMEOUT = timedelta(minutes=10)


def train(job: Job, config: Config) -> Any:
    """Returns the export's report, or else the last epoch's metrics if this process has trained."""
    trainer.check_settings(config.trainer)
    cluster = detect_cluster()
    job.values["trainer"] = trainer.as_launched(job, config.trainer, cluster)
    with ranks.leaving_errors_to_rank_zero(cluster), ExitStack() as held:

        def claim() -> Path:
            return held.enter_context(run_folder.claimed(config))

        if cluster is None:
            folder = claim()
        else:
            store = _meet(cluster)  # Kept until the end: under SLURM, rank 0 serves it.
            folder = run_folder.agree(store, cluster.rank, claim)
        job = _settled(job, config, folder)
        if cluster is not None or (count := local_ranks(job.values["trainer"])) == 1:
            return fit(job, validated(job.values), folder, cluster)
        status = ranks.launch(count, functools.partial(_as_launched_rank, job, folder))
        if status == 128 + signal.SIGTERM:
            sys.exit(status)
        if status:
            raise QatError(f"A rank stopped with exit status {status}. The run is in {folder}.")
        return read_report(folder / "export" / "report") if config.export.enabled else None


def _as_launched_rank(job: Job, folder: Path) -> None:
    cluster = detect_cluster()
    silence_libraries()
    with reporting_errors(), ranks.leaving_errors_to_rank_zero(cluster):
        fit(job, validated(job.values), folder, cluster)


def _meet(cluster: Cluster) -> Any:
    """Returns the store that the launched ranks share."""
    environment = trainer.cluster_environment(cluster)
    os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
    if cluster.launcher == "slurm" and cluster.rank == 0:
        print(f"Waiting for {cluster.size - 1} more SLURM tasks.", file=sys.stderr, flush=True)
    try:
        return next(dist.rendezvous("env://", cluster.rank, cluster.size, timeout=_MEETING_TIMEOUT))[0]
    except dist.DistError as error:
        raise ConfigError(
            f"The {cluster.size} ranks did not meet at {environment.main_address}:{environment.main_port} "
            f"({first_line(error)}). Start all of them with srun or torchrun, or set MASTER_ADDR and MASTER_PORT."
        ) from None


def _settled(job: Job, config: Config, folder: Path) -> Job:
    """Fills in what must stay the same for the whole run, however often it resumes."""
    values = {**job.values, "run_dir": str(folder)}
    # The start is stored as a number, or resuming for more epochs would take the model back to float.
    quantize_at = _quantize_at(config)
    if not (config.resume and run_folder.checkpoint_to_resume(folder)):
        values["model"], data = completed(config.model, config.data)
        values.update({"data": data} if data else {})
    elif not job.from_stored:  # A job of a sweep, which is composed anew.
        before = stored.read_config(folder / stored.CONFIG_FILE)
        values.update({name: {**before[name], **values[name]} for name in ("model", "data") if before.get(name)})
        if config.schedule.quantize_at is None:
            quantize_at = before["schedule"].get("quantize_at")
    values["schedule"] = {**values.get("schedule", {}), "quantize_at": quantize_at}
    return dataclasses.replace(job, values=values)


def _quantize_at(config: Config) -> float | None:
    schedule = config.schedule
    if schedule.quantize_at is not None or not schedule.float_share or any(e.fake_quant for e in schedule.events):
        return schedule.quantize_at
    if config.init_from or config.trainer.get("max_steps", -1) != -1:
        return 0
    share = math.floor(schedule.float_share * (config.trainer.get("max_epochs") or 0))
    before_freezes = [at - 1 for at in (schedule.freeze_bn_at, schedule.freeze_observers_at) if at is not None]
    return max(min([share, *before_freezes]), 0)
