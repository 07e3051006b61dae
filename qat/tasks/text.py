"""Labelled texts from the user's files, tokenized for a Hugging Face model."""

import functools
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from qat.support.errors import ConfigError, DataError, nearest, require_one_of
from qat.tasks.data import SplitData
from qat.tasks.huggingface import load_tokenizer
from qat.tasks.readers import labels
from qat.tasks.readers.names import folded
from qat.tasks.readers.tables import Column, Row, read_columns

DEFAULT_MAX_LENGTH = 128

#: (label, one text or a pair)
Sample = tuple[int, list[str]]


def _tokenized(tokenizer: Any, max_length: int, fixed_sizes: bool, samples: list[Sample]) -> dict[str, torch.Tensor]:
    columns = map(list, zip(*(texts for _, texts in samples), strict=True))
    padding = "max_length" if fixed_sizes else "longest"
    tokens = tokenizer(*columns, padding=padding, truncation=True, max_length=max_length, return_tensors="pt")
    return {**tokens, "labels": torch.tensor([label for label, _ in samples])}


class TextFiles(SplitData):
    """Labelled texts in CSV, TSV or JSON Lines.

    Args:
        train: The training file.
        tokenizer: A model on the Hugging Face Hub, or a folder.
        val: The validation file. Without it, some training rows are held out.
        text_column: A header's name, or a position from 0 in a file with no header.
        label_column: The same, for the label.
        pair_column: The same, for the second text of a pair.
        encoding: The files' encoding.
        max_length: Longer texts are cut to this many tokens.
        val_share: The share to hold out without `val`. It is 0.1 unless set.
        batch_size: Texts per batch, on each device.
        num_workers: Processes that load batches.
        padding_side: `left` or `right`. Unless set it is `right`, where padding shifts no token's position.
        fixed_sizes: Whether to pad every text to `max_length`. The command sets it for `.tflite` and `.pte` files.
    """

    def __init__(
        self,
        train: str,
        tokenizer: str,
        val: str | None = None,
        text_column: Column = "text",
        label_column: Column = "label",
        pair_column: Column | None = None,
        encoding: str = "utf-8-sig",
        max_length: int = DEFAULT_MAX_LENGTH,
        val_share: float | None = None,
        batch_size: int = 32,
        num_workers: int = 0,
        padding_side: str | None = None,
        fixed_sizes: bool = False,
    ) -> None:
        super().__init__(batch_size, num_workers, val_share)
        self.fixed_sizes = fixed_sizes
        self.columns = [label_column, text_column, *([] if pair_column is None else [pair_column])]
        distinct = {folded(str(column)) for column in self.columns}
        if len({type(column) for column in self.columns}) > 1 or len(distinct) < len(self.columns):
            raise ConfigError(f"The data's columns, {self.columns}, must differ, and be all names or all numbers.")
        if any(isinstance(column, int) and column < 0 for column in self.columns):
            raise ConfigError(f"The data's columns, {self.columns}, cannot be negative. They count from 0.")
        if max_length < 4:
            raise ConfigError(f"data.max_length={max_length} is not allowed. Use 4 or more.")
        if padding_side is not None:
            require_one_of("data.padding_side", padding_side, ("left", "right"))
        self.train = Path(train).expanduser()
        self.val = Path(val).expanduser() if val else None
        self.tokenizer_name = tokenizer
        self.max_length = max_length
        self.encoding = encoding
        self._padding_side = padding_side

    @property
    def padding_side(self) -> str | None:
        """None leaves it to the tokenizer, as the first release did."""
        return self._padding_side or (None if self.first_release else "right")

    def _key(self, label: str) -> str:
        return labels.first_release_key(label) if self.first_release else labels.label_key(label)

    def _rows(self, path: Path) -> list[Row]:
        rows = read_columns(path, self.columns, self.encoding)
        header = [folded(str(column)) for column in self.columns]
        for line, (label, *texts) in rows:
            if not self._key(label) or not any(texts):
                lacking = "text" if self._key(label) else "label"
                raise DataError(f"{path}: line {line} has no {lacking}. Fill it in, or remove the row.")
            if folded(label) == header[0] and folded(texts[0]) == header[1] and isinstance(self.columns[0], str):
                raise DataError(f"{path}: line {line} repeats the header. Remove it.")
            if not self.first_release and (error := next(filter(labels.is_error_value, (label, *texts)), None)):
                raise DataError(f"{path}: line {line} has the spreadsheet error {error}. Mend it, or remove the row.")
        line, (label, *_) = rows[0]
        counts = Counter(self._key(cells[0]) for _, cells in rows)
        is_lone_word = label.isalpha() and counts[self._key(label)] == 1
        if isinstance(self.columns[0], int) and is_lone_word and len(rows) > 2 * len(counts):
            raise DataError(
                f"{path}: line {line} looks like a header, as no other row has the label {label!r}. Name the columns."
            )
        return rows

    def _class_names(self, path: Path, rows: list[Row]) -> list[str]:
        if self.first_release:
            return sorted({self._key(cells[0]) for _, cells in rows}, key=labels.class_order)
        try:
            names = labels.class_names((line, cells[0]) for line, cells in rows)
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
        stored = {self._key(name): name for name in self.stored_classes}
        return sorted((stored.get(key, name) for key, name in names.items()), key=labels.class_order)

    def _samples(self, path: Path, rows: list[Row]) -> list[Sample]:
        known = {self._key(name): index for index, name in enumerate(self.classes)}
        for line, (label, *_) in rows:
            if self._key(label) not in known:
                raise DataError(
                    f"{path}: line {line} has the label {label!r}, which training lacks. {nearest(label, self.classes)}"
                )
        return [(known[self._key(label)], texts) for _, (label, *texts) in rows]

    def _warn_of_lone_labels(self, rows: list[Row]) -> None:
        """A typo or a row of totals would become a class."""
        counts = Counter(self._key(cells[0]) for _, cells in rows)
        lone = [(line, label) for line, (label, *_) in rows if counts[self._key(label)] == 1]
        if lone and len(lone) < len(counts):
            line, label = lone[0]
            warnings.warn(
                f"{self.train}: only line {line} has the label {label!r}, which becomes a class. If that is a mistake, "
                f"mend or remove the row. Labels with only one row: {len(lone)}.",
                stacklevel=1,
            )

    def read(self) -> None:
        """Reads the files, which needs no tokenizer."""
        rows = self._rows(self.train)
        found = self._class_names(self.train, rows)
        if not self.stored_classes and not 2 <= len(found) <= max(len(rows) / 2, 2):
            raise DataError(
                f"{self.train} has {len(found)} different labels in {len(rows)} rows. Check data.label_column."
            )
        self.label_classes(found, self.train)
        self._warn_of_lone_labels(rows)
        samples = self._samples(self.train, rows)
        if self.val is None:
            # By the text alone, so that copies of it stay on one side, and a corrected label does not move it.
            identities = ["\t".join(texts) for _, texts in samples]
            self.train_set, self.val_set = self.hold_out(samples, [label for label, _ in samples], identities)
        else:
            self.refuse_unused("val_share", self.val_share, f"{self.val} is the validation set")
            self.val_set = self._samples(self.val, self._rows(self.val))
            self.train_set = samples

    def _check_max_length(self) -> None:
        texts = len(self.columns) - 1
        least = self.tokenizer.num_special_tokens_to_add(pair=texts == 2) + texts
        if self.max_length < least:
            raise ConfigError(f"data.max_length={self.max_length} leaves no room for the text. Use {least} or more.")
        if self.max_length > (most := self.tokenizer.model_max_length):
            raise ConfigError(f"data.max_length={self.max_length} is more than the model takes. Use {most} or less.")

    def load(self) -> None:
        self.read()
        self.tokenizer = load_tokenizer(self.tokenizer_name)
        self.tokenizer.padding_side = self.padding_side or self.tokenizer.padding_side
        if not self.first_release:
            self._check_max_length()
        self.collate = functools.partial(_tokenized, self.tokenizer, self.max_length, self.fixed_sizes)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "tokenizer": self.tokenizer_name,
            "max_length": self.max_length,
            "padding_side": self.padding_side or "the tokenizer's",
        }
