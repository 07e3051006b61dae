"""Reads named or numbered columns from CSV, TSV and JSON Lines files."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from qat.support.errors import DataError, nearest
from qat.tasks.readers.names import folded

#: A header's name, or a position from 0 in a file with no header.
Column = str | int
#: (line number, cells)
Row = tuple[int, list[str]]

_SEPARATORS = "\t,;|"
#: A header is looked for in this many rows, so that titles may stand above it.
_HEADER_ROWS = 50
_LONGEST_CELL = 10_000_000
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_TSV_CELL = re.compile(r'\t("(?:[^"]|"")*+"(?=\t|$)|[^\t]*)')


def _key(name: object) -> str:
    return folded(" ".join(str(name).split()))


def _parsed(text: str, separator: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        yield from ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
    except csv.Error as error:
        raise DataError(f"line {reader.line_num} cannot be read ({error}). Check its quotation marks.") from None


def _tsv_cells(line: str, width: int) -> list[str]:
    """Most TSV files quote nothing, so a quotation mark counts only if it encloses a whole cell."""
    cells = line.split("\t")
    # The added tab stands for the start of the line, so that an empty first cell is found too.
    if len(cells) > width and len(joined := _TSV_CELL.findall("\t" + line)) >= width:
        cells = joined
    return [match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell for cell in cells]


def _tsv_lines(text: str, width: int) -> Iterator[Row]:
    return ((number, _tsv_cells(line, width)) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _tsv_rows(text: str, header: int, width: int, label_position: int) -> list[Row]:
    """A row is a line, unless quoted cells span lines."""
    lines = [row for row in _tsv_lines(text, width) if row[0] > header]
    lines_are_whole = all(len(cells) >= width for _, cells in lines)
    try:
        quoted = [row for row in _parsed(text, "\t", strict=True) if row[0] > header]
    except DataError:
        if lines_are_whole:
            return lines
        raise
    if not lines_are_whole:
        return quoted
    if len(quoted) >= len(lines) or any(len(cells) < width for _, cells in quoted):
        return lines
    # One line opens a quote and a later one closes it. If they are one cell, its pieces are no known labels.
    labels = {cells[label_position].strip() for _, cells in quoted}
    return lines if all(cells[label_position].strip() in labels for _, cells in lines) else quoted


def _layout(text: str, columns: Sequence[Column]) -> tuple[str, int, list[int], int]:
    """(separator, the header's line or 0, the columns' positions, the table's width)."""
    heads = {s: list(itertools.islice(_parsed(text, s, strict=False), _HEADER_ROWS)) for s in _SEPARATORS}
    if not heads[","]:
        raise DataError("it is empty.")
    if all(isinstance(column, int) for column in columns):
        positions = [int(column) for column in columns]
        tsv_lines = list(itertools.islice(_tsv_lines(text, max(positions) + 1), _HEADER_ROWS))
        for separator, rows in [("\t", tsv_lines), *heads.items()]:
            widths = [len(cells) for _, cells in rows if len(cells) > max(positions)]
            if len(widths) > 0.9 * len(rows):
                return separator, 0, positions, min(widths)
        raise DataError(f"its rows do not all have a column {max(positions)}. Columns count from 0.")
    wanted = [_key(column) for column in columns]
    for separator, rows in heads.items():
        for line, cells in rows:
            names = [_key(cell) for cell in cells]
            if set(wanted) <= set(names):
                if twice := [name for name in wanted if names.count(name) > 1]:
                    raise DataError(f"two columns are called {twice[0]!r}. Rename one.")
                return separator, line, [names.index(name) for name in wanted], len(names)
    names = [_key(cell)[:30] for cell in max((rows[0][1] for rows in heads.values() if rows), key=len)]
    missing = next((name for name in wanted if name not in names), wanted[0])
    raise DataError(
        f"no header has the column {missing!r}. {nearest(missing, names)} "
        "For a file with no header, give the columns as numbers from 0."
    )


def _delimited(text: str, columns: Sequence[Column]) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    separator, header, positions, width = _layout(text, columns)
    if separator == "\t":
        rows = _tsv_rows(text, header, width, positions[0])
    else:
        rows = [row for row in _parsed(text, separator, strict=True) if row[0] > header]
    for line, cells in rows:
        if len(cells) <= max(positions) or any(map(str.strip, cells[width:])):
            raise DataError(
                f"line {line} has {len(cells)} cells, not {width}. Put a text that holds {separator!r} in quotes."
            )
        yield line, [cells[position] for position in positions]


def _json_lines(text: str, columns: Sequence[Column]) -> Iterator[Row]:
    for line, source in enumerate(text.split("\n"), 1):
        if not source.strip():
            continue
        try:
            # As floats, the labels 1.1 and 1.10 would be one. NaN and Infinity are missing values.
            fields = json.loads(source, parse_float=str, parse_constant=lambda _: None).items()
        except (ValueError, AttributeError, RecursionError):
            raise DataError(f"line {line} is not a JSON object. JSON Lines has one whole object per line.") from None
        record = {_key(name): value for name, value in fields}
        for column in columns:
            if len(record) < len(fields) and sum(_key(name) == _key(column) for name, _ in fields) > 1:
                raise DataError(f"line {line} has two fields called {column!r}. Rename one.")
            if _key(column) not in record:
                raise DataError(f"line {line} has no {column!r}. {nearest(_key(column), record)}")
            if isinstance(record[_key(column)], list | dict):
                raise DataError(f"line {line} has several values under {column!r}. Give one text and one label.")
        yield line, ["" if record[_key(column)] is None else str(record[_key(column)]) for column in columns]


def text_files(path: Path) -> list[Path]:
    """The file itself, or all `.txt` files under a folder."""
    return sorted(each for each in path.rglob("*") if each.suffix.lower() == ".txt") if path.is_dir() else [path]


def read_text(path: Path, encoding: str = "utf-8-sig", setting: str | None = "data.encoding") -> str:
    """`setting` is the name under which the user can give another encoding."""
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        remedy = "Save it as UTF-8" + (f", or set {setting}" if setting else "")
        raise DataError(f"{path} is not {encoding} text ({error}). {remedy}.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be opened ({error.strerror}).") from None


def read_columns(
    path: Path, columns: Sequence[Column], encoding: str = "utf-8-sig", setting: str = "data.encoding"
) -> list[Row]:
    """The file's rows, cut down to `columns`, with each run of white space as one space.

    Args:
        path: A JSON Lines file if its name says so, or else a table with tabs, commas, semicolons or bars.
        columns: The columns to read, with the labels' first.
        encoding: The file's encoding.
        setting: The name under which the user sets that, for messages.
    """
    text = read_text(path, encoding, setting)
    read = _json_lines if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _delimited
    try:
        rows = [(line, [" ".join(cell.split()) for cell in cells]) for line, cells in read(text, columns)]
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    if not rows:
        raise DataError(f"{path} has no rows.")
    return rows
