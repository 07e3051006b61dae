"""Shows long work on a terminal. Where standard error goes to a file, nothing is written."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import length_hint
from typing import Any

from qat.support.distributed import Ranks


class _Display(threading.local):
    #: The display of the outermost stage, to which inner ones add their lines.
    progress: Any = None


_display = _Display()


def _new_progress() -> Any:
    from rich import progress
    from rich.console import Console

    text = progress.TextColumn("{task.description}", markup=False)
    columns = (text, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn())
    # Standard output may be a pipe, so what is printed must stay there.
    settings: Any = {"transient": True, "redirect_stdout": sys.stdout.isatty()}
    return progress.Progress(*columns, console=Console(file=sys.stderr), refresh_per_second=2, **settings)


@contextmanager
def stage(title: str, total: float | None = None, outermost: bool = True) -> Iterator[Callable[[], None]]:
    """A line for the length of the block. Yields a function to call after each of `total` pieces of work.

    Without `outermost`, it shows only inside another stage. That is for work that may run under Lightning's own bar.
    """
    with ExitStack() as stack:
        if _display.progress is None:
            if not (outermost and sys.stderr.isatty() and Ranks.all().rank == 0):
                yield lambda: None
                return
            _display.progress = stack.enter_context(_new_progress())
            stack.callback(setattr, _display, "progress", None)
        progress = _display.progress
        task = progress.add_task(title, total=total)
        stack.callback(progress.remove_task, task)
        yield lambda: progress.advance(task)


def tracked[Item](title: str, items: Iterable[Item], total: int | None = None) -> Iterator[Item]:
    """The items, with a line inside the present stage that counts them."""
    with stage(title, total or length_hint(items) or None, outermost=False) as advance:
        for item in items:
            yield item
            advance()
