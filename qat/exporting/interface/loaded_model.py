"""Runs an exported file on tensors, with the signature of the model that it came from."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat.engine.simulation import learned_ranges
from qat.exporting.interface.packed_sequences import packed
from qat.exporting.interface.signature import Signature
from qat.support.errors import ExportError, QatError
from qat.support.examples import Example

FORMAT_VERSION = 1
METADATA_KEY = "qat"
#: Op counts by what they compute in: `int8`, `float` and `conversions`.
OpCounts = dict[str, dict[str, int]]
#: By input: a number for each fixed size, and a name for each free one.
Shapes = dict[str, list[int | str]]


def metadata(signature: Signature, shapes: Shapes, target: str, recurrent: bool, weights: str) -> str:
    stored = {"format_version": FORMAT_VERSION, "signature": asdict(signature), "shapes": shapes, "target": target}
    return json.dumps({**stored, "recurrent": recurrent, "weights": weights})


def weights_digest(network: nn.Module) -> str:
    """Tells which weights a file was made from. `network` is on the CPU."""
    digest = hashlib.sha256()
    for name, parameter in network.named_parameters():
        if not name.endswith(learned_ranges.PARAMETER):
            digest.update(parameter.detach().to_dense().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def counted(ops: Iterable[tuple[str, str]]) -> OpCounts:
    """From pairs of (`int8`, `float` or `conversions`, the op's name). The most frequent ops come first."""
    counts: dict[str, Counter[str]] = {"int8": Counter(), "float": Counter(), "conversions": Counter()}
    for kind, name in ops:
        counts[kind][name] += 1
    return {kind: dict(counter.most_common()) for kind, counter in counts.items()}


class LoadedModel(ABC):
    """An exported file in one runtime. It is called like the model that it came from.

    A runtime is a subclass whose constructor takes the path, and which has `version`, `run` and `kernels`.

    Args:
        path: The file.
        stored: The text that the file holds under `METADATA_KEY`, or None if it has none.
    """

    #: The runtime's version, for the report.
    version: str

    def __init__(self, path: Path, stored: str | None) -> None:
        if not stored:
            raise ExportError(f"{path} was not written by qat.export. Open it with its runtime directly.")
        document = json.loads(stored)
        if document["format_version"] > FORMAT_VERSION:
            raise ExportError(
                f"{path} has format version {document['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade lightning-qat."
            )
        self.path, self.signature = path, Signature(**document["signature"])
        self.shapes: Shapes = document["shapes"]
        self.target: str = document["target"]
        #: The `weights_digest` of the network. Older files have none.
        self.weights: str | None = document.get("weights")
        #: A runtime checks most sizes itself, but a loop would broadcast a state of another batch size.
        self.checks_sizes: bool = document["recurrent"]

    @abstractmethod
    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """From the file's inputs to its outputs, both in order."""

    @abstractmethod
    def kernels(self, tensors: Sequence[Tensor]) -> OpCounts:
        """What really runs, after the runtime's own optimizations. `counted` builds the result."""

    def inputs(self, example: Example) -> list[Tensor]:
        return [x.detach().cpu().float() if x.is_floating_point() else x.cpu() for x in self.signature.feeds(example)]

    def _require_sizes(self, tensors: Sequence[Tensor]) -> None:
        named: dict[str, int] = {}
        for x, (name, shape) in zip(tensors, self.shapes.items(), strict=True):
            sizes = [m if isinstance(m, int) else named.setdefault(m, n) for n, m in zip(x.shape, shape, strict=False)]
            if x.dim() != len(shape) or list(x.shape) != sizes:
                raise ValueError(f"{name} has the shape {list(x.shape)}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self.inputs(Example(args, kwargs))
        try:
            if self.checks_sizes:
                self._require_sizes(tensors)
            outputs = self.run(tensors)
        except QatError:
            raise
        except Exception as error:  # The runtimes' exception classes share no other base.
            raise ExportError(f"The file, which takes {self.shapes}, failed on this input: {error}") from error
        return packed(self.signature.result(outputs))
