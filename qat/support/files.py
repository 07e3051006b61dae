"""Writing a file so that a crash or a full disk never damages the one it replaces."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


def flush(path: Path) -> None:
    """Forces the file onto the disk. A full disk may raise its error only at this point."""
    with path.open("rb+") as written:
        os.fsync(written.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        flush(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Keeps other processes and threads from writing `path`. Raises `filelock.Timeout` if one is doing so."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file = path.with_name(f".{path.name}.lock")
    with FileLock(lock_file, timeout=0):
        if not lock_file.exists():
            raise Timeout(str(lock_file))  # Its holder removed it just now, so this lock keeps nobody out.
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release.
                lock_file.unlink()
