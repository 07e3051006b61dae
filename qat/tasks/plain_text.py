"""Running text from the user's files, cut into blocks of tokens for a language model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import StackDataset

from qat.support.errors import ConfigError, DataError
from qat.support.quiet import quietly
from qat.tasks.data import SplitData
from qat.tasks.huggingface import load_tokenizer, name_for_report
from qat.tasks.readers.tables import read_text, text_files

#: A tokenizer takes about a hundred times a text's size in memory, so it gets this many characters at a time.
_PIECE = 1 << 18


class PlainText(SplitData):
    """A text file, or a folder of `.txt` files. The model's end token follows each file.

    Args:
        train: The training text.
        tokenizer: A model on the Hugging Face Hub, or a folder.
        val: The validation text. Without it, the end of the training text is held out.
        encoding: The files' encoding.
        block_length: Tokens per sample.
        val_share: The share to hold out without `val`. It is 0.1 unless set.
        batch_size: Blocks per batch, on each device.
        num_workers: Processes that load batches.
    """

    def __init__(
        self,
        train: str,
        tokenizer: str,
        val: str | None = None,
        encoding: str = "utf-8-sig",
        block_length: int = 256,
        val_share: float | None = None,
        batch_size: int = 8,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers, val_share)
        if block_length < 2 or not 0 < (self.default_val_share if val_share is None else val_share) < 1:
            raise ConfigError("data.block_length must be 2 or more, and data.val_share between 0 and 1.")
        self.train, self.val = Path(train).expanduser(), Path(val).expanduser() if val else None
        self.tokenizer_name, self.encoding, self.block_length = tokenizer, encoding, block_length

    def _tokens(self, file: Path, tokenizer: Any) -> Tensor:
        text, start, pieces = read_text(file, self.encoding), 0, []
        while start < len(text):
            # In front of a space, where tokenizers split too.
            end = found if (found := text.find(" ", start + _PIECE, start + 2 * _PIECE)) > 0 else start + 2 * _PIECE
            with quietly():
                pieces.append(tokenizer(text[start:end], add_special_tokens=False)["input_ids"])
            pieces[-1], start = torch.tensor(pieces[-1], dtype=torch.long), end
        ends = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return torch.cat([*pieces, torch.tensor(ends, dtype=torch.long)])

    def _blocks(self, path: Path, tokenizer: Any, fewest: int) -> Tensor:
        by_file = (self._tokens(file, tokenizer) for file in text_files(path))
        tokens = torch.cat([torch.empty(0, dtype=torch.long), *by_file])
        if (count := len(tokens) // self.block_length) < fewest:
            raise DataError(
                f"{path} has {len(tokens)} tokens, and {fewest * self.block_length} are needed. "
                "Give more text, or lower data.block_length."
            )
        return tokens[: count * self.block_length].view(count, -1)

    def load(self) -> None:
        tokenizer = load_tokenizer(self.tokenizer_name)
        if self.block_length > (most := tokenizer.model_max_length):
            raise ConfigError(
                f"data.block_length={self.block_length} is more than the model takes. Use {most} or less."
            )
        train = self._blocks(self.train, tokenizer, fewest=1 if self.val else 2)
        if self.val is None:
            # Neighbouring blocks share their subject, so scattered ones would flatter the model.
            held = min(max(round((self.val_share or self.default_val_share) * len(train)), 1), len(train) - 1)
            train, val = train[:-held], train[-held:]
        else:
            self.refuse_unused("val_share", self.val_share, f"{self.val} is the validation set")
            val = self._blocks(self.val, tokenizer, fewest=1)
        self.train_set, self.val_set = (StackDataset(input_ids=blocks) for blocks in (train, val))  # type: ignore[arg-type]

    def preprocessing(self) -> dict[str, Any]:
        return {"tokenizer": name_for_report(self.tokenizer_name)}
