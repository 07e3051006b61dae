"""`qat plan`: shows how each op would be quantized."""

from qat.cli.commands.opening import open_checkpoint
from qat.cli.config.job import Job
from qat.cli.config.schema import Config
from qat.engine.describe import describe


def plan(job: Job, config: Config) -> None:
    with open_checkpoint(job, config, needs_data=False, calibrates=False) as opened:
        print(describe(opened.built.module))
