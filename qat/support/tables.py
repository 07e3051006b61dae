"""Tables and figures as a terminal shows them."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qat.support.errors import printable


def size_in_words(size: float) -> str:
    """As in "17.7 MB"."""
    return filesize.decimal(round(size))


def _cell(value: Any) -> Text:
    """It is a Text, so that brackets in a metric's name are not read as markup."""
    if isinstance(value, float):
        if abs(value) >= 100:
            return Text(f"{value:,.0f}")
        return Text(f"{value:.1f}" if abs(value) >= 10 else f"{value:.4f}")
    return Text("" if value is None else printable(str(value)))


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Each row starts with its name, which has no heading."""
    laid_out = Table(box=box.SIMPLE_HEAD)
    laid_out.add_column("", overflow="fold")
    for column in columns:
        laid_out.add_column(_cell(column), justify="right", overflow="fold")
    for row in rows:
        laid_out.add_row(*map(_cell, row))
    console = Console(color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(laid_out)
    return captured.get().removesuffix("\n")


def table_of_metrics(metrics: dict[str, dict[str, float]]) -> str:
    names = dict.fromkeys(name for column in metrics.values() for name in column)
    return table(list(metrics), ((name, *(column.get(name) for column in metrics.values())) for name in names))
