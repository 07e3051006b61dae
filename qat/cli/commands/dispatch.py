"""Checks a job's config and runs its command. Each command is imported only then, as that takes seconds."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from qat.cli.config import effects
from qat.cli.config.job import Job
from qat.cli.config.schema import Config, validated
from qat.cli.process import heavy_imports, silence_libraries

_FUNCTIONS = {
    "quantize": "qat.cli.commands.quantize:quantize",
    "train": "qat.cli.commands.train:train",
    "convert": "qat.cli.commands.convert:convert",
    "evaluate": "qat.cli.commands.evaluate:evaluate",
    "analyze": "qat.cli.commands.analyze:analyze",
    "plan": "qat.cli.commands.plan:plan",
}


@functools.cache
def _imported(command: str) -> Callable[[Job, Config], Any]:
    with heavy_imports():
        return pkgutil.resolve_name(_FUNCTIONS[command])


def run_command(job: Job) -> Any:
    """Returns the report of the export that the command made, if it made one."""
    config = validated(job.values)
    effects.require_effect(job, config)
    sys.path.extend(path for path in job.import_paths if path not in sys.path)
    silence_libraries()
    return _imported(job.command)(job, config)
