"""Writing a file so that a crash or a full disk never damages the one it replaces."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, keep_suffix: bool = False) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so that what a killed process left behind is reused and does not pile up.
    scratch = path.with_name(f".{path.name}.partial{path.suffix * keep_suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
