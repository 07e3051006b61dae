"""Records a float forward pass, so that it can be replayed one layer at a time, in float and quantized side by side.

Fitting a layer takes its inputs from all batches, after the layers before it are fitted. A model's `forward` cannot be
paused for that, and running it again for each layer would take quadratic time. A tape of its aten ops can be paused,
and replaying it runs none of the model's own code. Branches and all integer and boolean results stay as they were in
float, so both sides have the same shapes, and their rows correspond.
"""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qat.engine.ops.op import Arguments
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site
from qat.engine.simulation.handler import Handler, LayerOutput, Memory, Quantize, Wrapper
from qat.support.pytree import tensors_in
from qat.support.torch_private import TorchDispatchMode, is_wrapper, written_by


@dataclass(eq=False)
class _Slot:
    """Stands for a float tensor that the pass computed."""

    #: 0 for a view of a constant, such as a transposed weight.
    nbytes: int
    made_at: int
    last_read: int


class _Entry(NamedTuple):
    #: An aten op, the index of a quantizer, or the site of a layer.
    what: Any
    arguments: Any
    results: list[_Slot | None]


class Sides(NamedTuple):
    """A layer's call in the float model, and in the quantized one."""

    exact: LayerCall
    quantized: LayerCall


def _mapped(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, kind, each) for each in value)
    return {key: _mapped(function, kind, each) for key, each in value.items()} if type(value) is dict else value


def _is_real(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _memory(x: Tensor) -> int:
    return id(x.untyped_storage()) if x.layout == torch.strided else id(x)


class Tape(TorchDispatchMode):
    """Records the ops that run inside `with tape:`. The model's handler must be a `Recording` of it."""

    #: An op such as `torch.cond` goes on the tape as a whole.
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[_Entry] = []
        self._slots, self._copies = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._is_paused = False
        #: By id: the memory of the tensors that are not from the tape, such as parameters and buffers. Where an op
        #: writes to one, this has a copy from before that, with which each side of a replay starts.
        self._constants: dict[int, torch.UntypedStorage | None] = {}
        self._copied_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return func(*args, **(kwargs or {}))
        written = [x for x in tensors_in(written_by(func, args, kwargs or {})) if _is_real(x)]
        for x in written:
            is_constant = x not in self._slots or _memory(x) in self._constants
            if (
                is_constant
                and x.layout == torch.strided
                and not is_wrapper(x)
                and self._constants.get(_memory(x)) is None
            ):
                self._constants[_memory(x)] = x.untyped_storage().clone()
        result = func(*args, **(kwargs or {}))
        if written or any(map(_is_real, tensors_in(result))):
            self.add(func, (args, kwargs or {}), result)
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _reference(self, x: Tensor) -> Any:
        if x in self._slots:
            self._slots[x].last_read = len(self.entries)
            return self._slots[x]
        if _is_real(x):
            self._constants.setdefault(_memory(x), None)
            return x
        # The model may go on to change an index or a mask in place.
        if x not in self._copies or x.layout != torch.strided or not torch.equal(self._copies[x], x):
            self._copies[x] = x.clone()
            self._copied_bytes += x.numel() * x.element_size()
        return self._copies[x]

    def add(self, what: Any, arguments: Any, result: Any) -> None:
        now, entry = len(self.entries), _Entry(what, _mapped(self._reference, Tensor, arguments), [])
        for x in tensors_in(result):
            if _is_real(x):
                size = 0 if _memory(x) in self._constants else x.numel() * x.element_size()
                self._slots[x] = _Slot(size, now, now)
            entry.results.append(self._slots[x] if _is_real(x) else None)
        self.entries.append(entry)

    def held_bytes(self) -> int:
        """About the most memory that a replay holds while it waits at a layer."""
        changes = [0] * (len(self.entries) + 1)
        for slot in filter(None, (slot for entry in self.entries for slot in entry.results)):
            changes[slot.made_at + 1] += slot.nbytes
            changes[slot.last_read + 1] -= slot.nbytes
        held = zip(itertools.accumulate(changes), self.entries, strict=False)
        return self._copied_bytes + 2 * max((size for size, entry in held if isinstance(entry.what, Site)), default=0)

    def replay(self, quantize: Callable[[int, Tensor], Tensor]) -> Generator[tuple[Site, Sides], Tensor]:
        """Yields each layer's calls, and must be sent the quantized one's result. It ends at the last layer."""
        sides: tuple[dict[Any, Any], ...] = ({}, {})
        ending: dict[int, list[_Slot]] = {}
        last = max((index for index, entry in enumerate(self.entries) if isinstance(entry.what, Site)), default=-1)
        for index, (what, arguments, slots) in enumerate(self.entries[: last + 1]):
            exact, quantized = (self._filled(arguments, side) for side in sides)
            if isinstance(what, Site):
                calls = Sides(_call(what, *exact), _call(what, *quantized))
                output = yield what, calls
                if index == last:
                    return
                results = _laid_out_alike(calls.exact.run_in_float(), output)
                del calls, output
            elif isinstance(what, int):
                results = _rounded(exact[0], quantized[0], quantize(what, quantized[0]), memory=exact[1])
            else:
                results = _run_twice(what, exact, quantized)
            for side, result in zip(sides, results, strict=True):
                side.update((slot, x) for slot, x in zip(slots, tensors_in(result), strict=True) if slot)
            del exact, quantized, results, result
            for slot in filter(None, slots):
                ending.setdefault(slot.last_read, []).append(slot)
            for slot in ending.pop(index, ()):
                for side in sides:
                    del side[slot]

    def _filled(self, arguments: Any, side: dict[Any, Any]) -> Any:
        def value(item: Any) -> Tensor:
            if isinstance(item, _Slot):
                return side[item]
            if not _is_real(item) or (before := self._constants.get(_memory(item))) is None:
                return item
            if _memory(item) not in side:
                side[_memory(item)] = before.clone()
            return item.new_empty(0).set_(side[_memory(item)], item.storage_offset(), item.shape, item.stride())

        return _mapped(value, _Slot | Tensor, arguments)  # type: ignore[arg-type]


def _call(site: Site, function: Callable[..., Any], op: Any, args: Any, kwargs: Any, unrounded: Any) -> LayerCall:
    assert site.layer is not None
    call = LayerCall(function, Arguments(op, args, kwargs), site.layer.left)
    call.unrounded_input = unrounded
    return call


def _laid_out_alike(exact: Tensor, quantized: Tensor) -> tuple[Tensor, Tensor]:
    """The views on the tape count on the float result's strides."""
    return exact, quantized if quantized.stride() == exact.stride() else torch.empty_like(exact).copy_(quantized)


def _rounded(exact: Tensor, quantized: Tensor, rounded: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
    if memory == "target":
        return exact, quantized.copy_(rounded)
    return _laid_out_alike(exact.clone() if memory == "shared" else exact, rounded)


def _run_twice(op: Any, first: Any, second: Any) -> tuple[Any, Any]:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return op(*first[0], **first[1]), op(*second[0], **second[1])
    # A model that samples in eval mode must draw the same numbers on both sides.
    with torch.random.fork_rng(devices={x.device for x in tensors_in(first) if x.is_cuda}):
        result = op(*first[0], **first[1])
    return result, op(*second[0], **second[1])


class Recording(Wrapper):
    """Puts each quantizer and each layer on the tape as one entry. `inner` must compute in float."""

    def __init__(self, inner: Handler, tape: Tape) -> None:
        super().__init__(inner)
        self.tape = tape

    def activation(self, quantizer: int, x: Tensor, memory: Memory = "shared") -> Tensor:
        with self.tape.paused():
            result = self.inner.activation(quantizer, x, memory)
            result = result.clone() if memory == "shared" else result  # Other readers get it unrounded.
            self.tape.add(quantizer, (x, memory), result)
        return result

    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        arguments = call.arguments
        with self.tape.paused():
            output = self.inner.layer(site, call, may_fold)
            operands = (call.function, arguments.op, arguments.args, arguments.kwargs, call.unrounded_input)
            self.tape.add(site, operands, output.value)
        return output

    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        """It runs in float on both sides."""
        with self.tape.paused():
            self.inner.recurrent(site, call, self.inner.activation)
        return call.function(*call.args)
