"""Checks a job's config and runs its command. Each command imports what it needs, as that takes seconds."""

import functools
import gc
import importlib
import logging
import sys
import time
import warnings
from collections.abc import Callable

from qat.cli.config import effects
from qat.cli.config.job import Job
from qat.cli.config.schema import Config, validated
from qat.cli.run import ranks
from qat.cli.run.cluster import detect_cluster, limit_threads
from qat.support.errors import QatError, ReportNote

#: Libraries' advice that does not apply to how this command uses them.
_NOISE = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*Checkpoint directory .* exists and is not empty",
    ".*LeafSpec",
    ".*`srun` command is available",
    ".*module.s. in eval mode at the start of training",
)


@functools.cache
def _imported(command: str) -> Callable[[Job, Config], None]:
    """torch and Lightning make millions of lasting objects, which the garbage collector would walk again and again."""
    gc.disable()
    try:
        module = importlib.import_module(
            f"qat.cli.commands.{command if command in ('train', 'analyze') else 'convert'}"
        )
    finally:
        gc.freeze()
        gc.enable()
    return getattr(module, command)


def run_command(job: Job) -> None:
    config = validated(job.values)
    effects.require_effect(job, config)
    cluster = detect_cluster() if job.command == "train" else None
    sys.path.extend(path for path in job.import_paths if path not in sys.path)
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    warnings.filterwarnings("ignore", category=ReportNote)  # The closing table has them.
    logging.getLogger("torch.utils.cpp_extension").disabled = True
    run = _imported(job.command)
    limit_threads(cluster)
    try:
        run(job, config)
    except QatError:
        if cluster is not None and cluster.rank > 0:
            time.sleep(ranks.GRACE_SECONDS + 2)  # Rank 0 most likely says the same, and we are stopped first.
        raise
