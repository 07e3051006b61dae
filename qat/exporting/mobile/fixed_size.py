"""A file whose sizes are all fixed. `qat.load` runs it on any batch, piece by piece, where that gives the same."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from qat.exporting.interface.loaded_model import LoadedModel


class FixedSizeModel(LoadedModel):
    """A runtime for such files is a subclass that has `run_once` in place of `run`."""

    def __init__(self, path: Path, stored: str | None) -> None:
        super().__init__(path, stored)
        if json.loads(stored or "").get("samples_are_independent"):
            self.piece_size = int(next(iter(self.shapes.values()))[0])
            self.shapes = {name: ["batch", *shape[1:]] for name, shape in self.shapes.items()}

    @abstractmethod
    def run_once(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """On inputs of the file's own sizes."""

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if (size := self.piece_size) is None or (count := len(tensors[0])) == size:
            return self.run_once(tensors)
        results = []
        for start in range(0, max(count, 1), size):
            if start + size <= count:
                piece = [x[start : start + size] for x in tensors]
            elif not count:
                piece = [x.new_zeros(size, *x.shape[1:]) for x in tensors]
            else:  # The last sample fills the piece up.
                piece = [x[torch.arange(start, start + size).clamp(max=count - 1)] for x in tensors]
            results.append(self.run_once(piece))
        return [torch.cat(pieces)[:count] for pieces in zip(*results, strict=True)]
