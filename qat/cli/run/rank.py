"""The entry point of one rank that `qat train` has started."""

from qat.cli.commands.dispatch import run_command
from qat.cli.main import reporting_errors
from qat.cli.run.ranks import receive_job

if __name__ == "__main__":
    with reporting_errors():
        run_command(receive_job())
