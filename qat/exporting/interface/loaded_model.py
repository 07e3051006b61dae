"""Runs an exported file on tensors, with the signature of the model that it came from."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from qat.engine.simulation import learned_ranges
from qat.exporting.interface import conditions, detections
from qat.exporting.interface.boundary import as_in_model
from qat.exporting.interface.signature import Signature, kind_of
from qat.support.errors import ExportError, QatError
from qat.support.examples import Example

#: Version 2 added the conditions, the steps, and the signature's fields from `defaults` on.
FORMAT_VERSION = 2
METADATA_KEY = "qat"
#: Op counts by what they compute in: `int8`, `float` and `conversions`.
OpCounts = dict[str, dict[str, int]]
#: A runtime with a delegate lists under this key, once more, the ops that run on its own slow kernels.
UNDELEGATED = "undelegated"
#: By input: a number for each fixed size, and a name for each free one.
Shapes = dict[str, list[int | str]]

_REMEMBERED_SHAPES = 1024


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
        counts.setdefault(kind, Counter())[name] += 1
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
    #: If the file has a fixed batch size, and `run` splits any other batch: that size.
    piece_size: int | None = None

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
        self.planned_for: str = document.get("planned_for", "")
        #: The `weights_digest` of the network. Older files have none.
        self.weights: str | None = document.get("weights")
        #: Each is an expression of `conditions.py` on the names in `shapes`.
        self.conditions: list[conditions.Expression] = document.get("conditions", [])
        #: By the key of each step that the check compares: the name of its value in the file.
        self.steps: dict[str, str] = document.get("steps", {})
        #: The runtimes in which the check found the file's results wrong.
        self.wrong_in: list[str] = document.get("wrong_in", [])
        #: Whether it is a detector's, which takes one image. A call with a list of them runs it on each.
        self.image_by_image: bool = document.get("image_by_image", False)
        #: For a decoder with a KV cache: the model's class and its configs.
        self.generation: dict[str, Any] | None = document.get("generation")
        self._known_shapes: dict[tuple[torch.Size, ...], dict[str, int]] = {}

    @abstractmethod
    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """From the file's inputs to its outputs, both in order."""

    @abstractmethod
    def kernels(self, tensors: Sequence[Tensor]) -> OpCounts:
        """What really runs, after the runtime's own optimizations. `counted` builds the result."""

    def builds(self) -> "list[LoadedModel]":
        """Each way in which the runtime may compute a call. The check tries them all."""
        return [self]

    def _converted(self, name: str, x: Tensor) -> Tensor:
        signature = self.signature
        if (kind := signature.kinds.get(name)) not in (None, kind_of(x)):
            raise ExportError(
                f"The file takes {name} as {kind}, not as {x.dtype}. Convert it, or export with this type."
            )
        if not x.is_floating_point():
            return x.cpu()
        if x.dtype == torch.float64 and name in signature.cast_late and name not in signature.doubles:
            raise ExportError(
                f"The file takes {name} as float32, and the model would compute with it in float64 first. "
                "Export it with a float64 example."
            )
        x = x.detach().to("cpu", torch.float64 if name in signature.doubles else torch.float32)
        # numpy, since torch would wake its threads, which then compete with the runtime's.
        if name in signature.without_nan and numpy.isnan(x.numpy().min(initial=0)):
            raise ExportError(f"{name} holds a NaN, which int8 would turn into an ordinary number. Replace it first.")
        return x

    def inputs(self, example: Example) -> list[Tensor]:
        """The file's inputs for a call. Raises if the file does not hold for it."""
        tensors = list(map(self._converted, self.signature.inputs, self.signature.feeds(example)))
        self._sizes(tensors)
        return tensors

    def _sizes(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        """The free sizes by name. A runtime would broadcast a size that does not fit, or take the wrong branch."""
        key = tuple(x.shape for x in tensors)
        if (named := self._known_shapes.get(key)) is not None:
            return named
        named = {}
        for x, (name, shape) in zip(tensors, self.shapes.items(), strict=True):
            sizes = [m if isinstance(m, int) else named.setdefault(m, n) for n, m in zip(x.shape, shape, strict=False)]
            if x.dim() != len(shape) or list(x.shape) != sizes:
                raise self._failure(f"{name} has the shape {list(x.shape)}. Export it with an example of that shape.")
        for condition in self.conditions:
            if not conditions.holds(condition, named):
                found = " and ".join(f"{name} is {named[name]}" for name in sorted(conditions.names_in(condition)))
                raise self._failure(
                    f"it holds only where {conditions.text(condition)}, and {found}. The model's code takes another "
                    "path there, so export it with an example of that size."
                )
        if len(self._known_shapes) >= _REMEMBERED_SHAPES:
            self._known_shapes.clear()
        self._known_shapes[key] = named
        return named

    def _failure(self, cause: object) -> ExportError:
        return ExportError(f"The file, which takes {self.shapes}, failed on this input: {cause}")

    def by_name(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From inputs to outputs by their names in the file. It checks their sizes, and reads none of their values."""
        self._sizes(tensors := [inputs[name] for name in self.signature.inputs])
        return dict(zip(self.signature.outputs, self.outputs(tensors), strict=True))

    def outputs(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """`run`, with the runtime's errors as ours."""
        try:
            return self.run(tensors)
        except QatError:
            raise
        except Exception as error:  # The runtimes' exception classes share no other base.
            raise self._failure(error) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        example = Example(args, kwargs)
        if self.image_by_image and (calls := detections.calls_by_image(example)):
            return [call(self)[0] for call in calls]
        tensors = self.inputs(example)
        outputs = self.outputs(tensors)
        if self.signature.written:
            self.signature.write_back(example, outputs)
        result = self.signature.result(outputs, self._sizes(tensors))
        return result if isinstance(result, Tensor) else as_in_model(result)


class Tapped(NamedTuple):
    """A file in a runtime, with the values that the check compares as further outputs."""

    runtime: LoadedModel
    #: The keys of those values, in order. One of `runtime.steps` is missing here if the file has lost its value.
    keys: list[str]
