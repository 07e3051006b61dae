"""A file has no packed sequences, so they cross its boundary as padded tensors with their lengths."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from qat.support.overriding import overriding
from qat.support.pytree import map_tensors
from qat.support.torch_private import PACK, PAD, assume


class Padded(NamedTuple):
    """A packed sequence among a model's inputs or outputs, as the file has it. `data` is (batch, time, ...)."""

    data: Tensor
    lengths: Tensor


def padded(value: Any) -> Any:
    return map_tensors(lambda each: Padded(*pad_packed_sequence(each, batch_first=True)), value, PackedSequence)


def packed(value: Any) -> Any:
    return map_tensors(lambda each: pack_padded_sequence(each.data, each.lengths, True, False), value, Padded)


class NotingBatchSizes(TorchFunctionMode):
    """Keeps the `batch_sizes` of the latest sequence that was packed."""

    batch_sizes: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is PACK:
            self.batch_sizes = result[1]
        return result


class Lengths:
    """Stands in for `batch_sizes` under `torch.export`, where `data` holds every time step of every sequence."""

    device = torch.device("cpu")

    def __init__(self, lengths: Tensor, steps: int) -> None:
        self.lengths, self.steps = lengths, steps

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only so that torch's argument parser lets it through to the mode."""
        return NotImplemented

    def __getitem__(self, step: int) -> int:
        return self.lengths.shape[0]

    def size(self, dim: int) -> int:
        """The longest length is not known. `pad_packed_sequence` hands this 0 on, unless it has a `total_length`."""
        return 0

    def unpacked(self, data: Tensor, fill: float = 0.0) -> Tensor:
        """(time, batch, ...), with `fill` as the padding."""
        x = data.unflatten(0, (self.steps, self.lengths.shape[0]))
        ended = torch.arange(self.steps)[:, None] >= self.lengths
        return x.masked_fill(ended.view(*ended.shape, *[1] * (x.dim() - 2)), fill)


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Lengths]:
    x = x.transpose(0, 1) if batch_first else x
    assume(x.shape[1] == lengths.shape[0])
    stand_in = Lengths(lengths, x.shape[0])
    return stand_in.unpacked(x.flatten(0, 1)).flatten(0, 1), stand_in


def _pad(data: Tensor, stand_in: Lengths, batch_first: bool, fill: float, total: int) -> tuple[Tensor, Tensor]:
    x = stand_in.unpacked(data, fill)
    if isinstance(total, int) and total == 0:
        longest: Any = stand_in.lengths.max().item()
        assume(longest >= 1)
        assume(longest <= x.shape[0])
        x = x[:longest]
    else:
        x = nn.functional.pad(x, (0, 0) * (x.dim() - 1) + (0, total - x.shape[0]), value=fill)
    return x.transpose(0, 1) if batch_first else x, stand_in.lengths


class _StandingIn(TorchFunctionMode):
    """Replaces torch's two ops, whose shapes depend on the lengths' values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stand_ins: dict[Any, Any] = {PACK: _pack, PAD: _pad}
        return stand_ins.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def packing_symbolically(network: nn.Module) -> Iterator[None]:
    """Under `torch.export`: the network's packed sequences become padded ones with their `Lengths`."""

    def check_unless_packed(layer: Any, x: Tensor, hidden: Any, sizes: Any) -> None:
        """nn's check of a packed call turns the batch size into an int. The eager run has passed that check."""
        if not isinstance(sizes, Lengths):
            type(layer).check_forward_args(layer, x, hidden, sizes)

    with _StandingIn(), ExitStack() as undo:
        for layer in (module for module in network.modules() if isinstance(module, nn.RNNBase)):
            undo.enter_context(overriding(layer, check_forward_args=functools.partial(check_unless_packed, layer)))
        yield
