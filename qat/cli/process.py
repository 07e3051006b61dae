"""Warning filters and error reporting, for a command's main process and for each rank."""

import atexit
import gc
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from qat.support.errors import QatError, ReportNote, printable

#: Set in the ranks that `qat train` starts itself.
LAUNCHED = "QAT_LAUNCHED_RANK"

#: Libraries' warnings that do not apply to these commands. They have no category of their own, so match the text.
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
    for name in ("torch.utils.cpp_extension", "torch.utils._pytree"):
        logging.getLogger(name).disabled = True


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Our errors name their cause, so they end the command without a traceback."""
    try:
        yield
    except QatError as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Pauses the garbage collector, and then hides from it torch's millions of objects, which it would keep walking."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or Triton's bindings report their frozen objects as leaks.
