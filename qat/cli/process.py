"""What every process of a command does around its work, the ranks' too."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from qat.support.errors import QatError, ReportNote, printable

#: Libraries' advice that does not apply to how the commands use them. It has no category to be told by.
_NOISE = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*Checkpoint directory .* exists and is not empty",
    ".*LeafSpec",
    ".*`srun` command is available",
    ".*module.s. in eval mode at the start of training",
)


def silence_libraries() -> None:
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    warnings.filterwarnings("ignore", category=ReportNote)  # The closing table has them.
    logging.getLogger("torch.utils.cpp_extension").disabled = True


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Our errors name their cause, so they end the command without a traceback."""
    try:
        yield
    except QatError as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
