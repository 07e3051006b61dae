"""Labelled texts from the user's files, tokenized for a Hugging Face model."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from qat.errors import ConfigError, DataError, first_line, nearest
from qat.tasks.data import SplitData, held_out
from qat.tasks.models import optional_library
from qat.tasks.tables import Column, Row, read_columns


def _class_name(label: str) -> str:
    """`Positive` is `positive`, and a spreadsheet's `1.0`, `1,0` or `1.00E+00` is `1`. NaN is no label."""
    try:
        number = float(label.replace(",", "."))
    except ValueError:
        return label.casefold()
    return "" if not math.isfinite(number) else str(int(number)) if number.is_integer() else str(number)


def _in_order(name: str) -> tuple[int, str]:
    return (int(name), "") if re.fullmatch(r"-?\d+", name) else (0, name)


class TextFiles(SplitData):
    """Without `val`, `val_share` of the training rows is held out."""

    def __init__(
        self,
        train: str,
        tokenizer: str,
        val: str | None = None,
        text_column: Column = "text",
        label_column: Column = "label",
        pair_column: Column | None = None,
        encoding: str = "utf-8-sig",
        max_length: int = 128,
        val_share: float = 0.1,
        batch_size: int = 32,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        self.columns = [label_column, text_column, *([] if pair_column is None else [pair_column])]
        if len({type(column) for column in self.columns}) > 1 or len(set(self.columns)) < len(self.columns):
            raise ConfigError(f"The data's columns, {self.columns}, must differ, and be all names or all numbers.")
        if max_length < 4:
            raise ConfigError(f"data.max_length={max_length} is not allowed. Use 4 or more.")
        self.train, self.val = Path(train).expanduser(), Path(val).expanduser() if val else None
        self.tokenizer_name, self.max_length = tokenizer, max_length
        self.encoding, self.val_share = encoding, val_share

    def _rows(self, path: Path) -> list[Row]:
        cells = read_columns(path, self.columns, self.encoding)
        rows = [(line, [_class_name(label), *texts]) for line, (label, *texts) in cells]
        header = [str(column).casefold() for column in self.columns]
        for line, (label, *texts) in rows:
            if not label or not any(texts):
                lacking = "text" if label else "label"
                raise DataError(f"{path}: line {line} has no {lacking}. Fill it in, or remove the row.")
            if label == header[0] and texts[0].casefold() == header[1]:
                raise DataError(f"{path}: line {line} repeats the header. Remove it.")
        line, (label, *_) = rows[0]
        counts = Counter(cells[0] for _, cells in rows)
        if isinstance(self.columns[0], int) and counts[label] == 1 and len(rows) > 2 * len(counts) and label.isalpha():
            raise DataError(
                f"{path}: line {line} looks like a header, as no other row has the label {label!r}. Name the columns."
            )
        return rows

    def _samples(self, path: Path, rows: list[Row]) -> list[tuple[int, list[str]]]:
        labels = {name: index for index, name in enumerate(self.classes)}
        for line, (label, *_) in rows:
            if label not in labels:
                raise DataError(
                    f"{path}: line {line} has the label {label!r}, which training lacks. {nearest(label, labels)}"
                )
        return [(labels[label], texts) for _, (label, *texts) in rows]

    def read(self) -> None:
        rows = self._rows(self.train)
        self.classes = sorted({cells[0] for _, cells in rows}, key=_in_order)
        if len(self.classes) < 2 or len(self.classes) > max(len(rows) / 2, 2):
            raise DataError(
                f"{self.train} has {len(self.classes)} different labels in {len(rows)} rows. Check data.label_column."
            )
        samples = self._samples(self.train, rows)
        if self.val is not None:
            self.train_set, self.val_set = samples, self._samples(self.val, self._rows(self.val))
        else:
            parts = held_out([label for label, _ in samples], self.val_share)
            self.train_set, self.val_set = ([samples[index] for index in part] for part in parts)

    def load(self) -> None:
        self.read()
        try:
            library = optional_library("transformers")
            self.tokenizer = library.AutoTokenizer.from_pretrained(self.tokenizer_name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise DataError(
                f"The tokenizer {self.tokenizer_name!r} could not be loaded ({first_line(error)})."
            ) from error
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def collate(self, samples: list[tuple[int, list[str]]]) -> dict[str, torch.Tensor]:
        columns = map(list, zip(*(texts for _, texts in samples), strict=True))
        tokens = self.tokenizer(
            *columns, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        return {**tokens, "labels": torch.tensor([label for label, _ in samples])}

    def preprocessing(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer_name, "max_length": self.max_length}
