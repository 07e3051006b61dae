"""Checks a job's config and runs its command. Each command imports what it needs, as that takes seconds."""

import functools
import gc
import importlib
import logging
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from qat.cli import ranks
from qat.cli.schema import validated
from qat.errors import ConfigError, QatError

#: Libraries' advice that does not apply to how this command uses them.
_NOISE = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*Checkpoint directory .* exists and is not empty",
    ".*LeafSpec",
    # The closing table has these notes.
    "int8 is slower than float|The first input|The evaluation |The int8 outputs|Do not run|Plain torch",
    ".*`srun` command is available",
    ".*module.s. in eval mode at the start of training",
)
_ONLY_FOR = {
    "checkpoint": "convert, evaluate, analyze and plan",
    "file": "evaluate",
    "output": "convert and analyze",
    "budget": "analyze",
}


@functools.cache
def _imported(command: str) -> Callable[..., None]:
    """torch and Lightning make millions of lasting objects, which the garbage collector would walk again and again."""
    gc.disable()
    try:
        module = importlib.import_module(f"qat.cli.{command if command in ('train', 'analyze') else 'trained'}")
    finally:
        gc.freeze()
        gc.enable()
    return getattr(module, command)


def run_command(command: str, values: dict[str, Any], import_paths: list[str]) -> None:
    config = validated(values)
    for key, commands in _ONLY_FOR.items():
        if command == "train" and key in values:
            raise ConfigError(f"{key}= is for qat {commands}. To train on, use init_from=FILE or resume=true.")
    sys.path.extend(path for path in import_paths if path not in sys.path)
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    logging.getLogger("torch.utils.cpp_extension").disabled = True
    run = _imported(command)
    if command != "train":
        return run(config)
    try:
        run(config, values, import_paths)
    except QatError:
        if (cluster := ranks.cluster()) is not None and cluster.rank > 0:
            time.sleep(ranks.GRACE_SECONDS + 2)  # Rank 0 most likely says the same, and we are stopped first.
        raise
