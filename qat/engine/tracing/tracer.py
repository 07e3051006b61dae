"""Records the graph of the forward passes that it follows."""

import functools
import gc
import inspect
import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import replace
from types import CodeType
from typing import Any

from torch import Tensor, nn

from qat.engine.intercept.mode import Walker
from qat.engine.intercept.scope import Scope
from qat.engine.intercept.site_lookup import module_label
from qat.engine.ops.constants import UNPLANNED, Formula
from qat.engine.ops.custom import whole_module_op
from qat.engine.ops.op import Arguments, Op
from qat.engine.ops.table import tensors_read
from qat.engine.tracing.formulas import affine_of, formula_of
from qat.engine.tracing.graph import Graph, Node, TracedCall
from qat.engine.tracing.op_facts import inspect_site, multiplications
from qat.engine.tracing.origins import CONSTANT, UNKNOWN, Origins
from qat.support.pytree import named_tensors, opened, tensors_in
from qat.support.torch_private import in_func_transform

#: These give a tensor's values to Python, or to code that is out of sight. They count as readers.
_EXPOSING = {"numpy", "tolist", "item", "data_ptr", "untyped_storage", "__array__", "__dlpack__"}


def _counted(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, int]:
    """The result of a call that tracing does not look into, and its multiplications."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        result = function(*args, **kwargs)
    return result, counter.get_total_flops() // 2


@functools.cache
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions())


def _source_location() -> tuple[Any, ...]:
    """The call stack from the module's `forward` down to here.

    It is slow and does not compile, so only tracing uses it.
    """
    location = []
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not Scope.forward.__code__:
        if frame.f_globals.get("__name__") != __name__:
            location.append((frame.f_code, _positions(frame.f_code)[frame.f_lasti // 2]))
        frame = frame.f_back
    return tuple(location)


class Tracer(Walker):
    """Records the ops of the forward passes that it follows, and builds `graph` from them."""

    def __init__(self, root: nn.Module, caching: frozenset[str], lasting: Container[Tensor]) -> None:
        super().__init__(self, caching)
        sources = (Node(CONSTANT, "constant", constant=True), Node(UNKNOWN, "unknown"))
        self.graph = Graph({node.id: node for node in sources}, caching=caching)
        self.origins = Origins(root, lasting)
        self.in_eval = True
        #: Whether this pass adds to the nodes' multiplications.
        self.counts = True
        self.ids = itertools.count(1)
        self.identities: dict[Any, int] = {}
        #: By place in the source: the site or call ids that it has produced.
        self.ids_at: dict[Any, set[int]] = {}
        #: By edge: the place in the source that made it.
        self.places: dict[Any, Any] = {}
        #: For each call, its latest site or call id that had weights. The ops after it belong to that layer.
        self.anchors: dict[int | None, int] = {}
        self.op_counts: Counter[tuple[int | None, str]] = Counter()

    def begin(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for path, tensor in named_tensors(opened((args, kwargs))):
            node = self._node(self._identify("input", scope.key, path), "input")
            self.origins.set(tensor, (node.id, 0))
        output = self.within(self.enter, scope, args, kwargs)
        for tensor in tensors_in(opened(output)):
            self.graph.nodes[self.origins.of(tensor).value[0]].is_output = True
        return output

    def note_kept_results(self) -> None:
        """Marks the nodes whose results are still alive after the forward pass."""
        if any(self.graph.nodes[node].weight for node in self.origins.living_nodes()):
            gc.collect()  # Garbage in a reference cycle is not kept.
        for node in self.origins.living_nodes():
            self.graph.nodes[node].kept = True

    def _identify(self, *identity: Any) -> int:
        """The id for this key, which is new the first time that the key is seen."""
        if identity not in self.identities:
            self.identities[identity] = next(self.ids)
        return self.identities[identity]

    def _advance(self, label: str, weights: Any = None) -> int:
        """The site or call id that comes next, found by following the edges as a forward pass will.

        Where there is no edge yet, one is added. The source location then tells a loop, which returns to a known id,
        from a new site or call.
        """
        frame, flow = self.frame, self.graph.flow
        assert frame is not None and frame.state is not None
        edge, place = (frame.state, frame.training, label), (frame.call, label, _source_location())
        id = flow.edges.get(edge)
        if self.places.setdefault(edge, place) != place and id is not None and weights is None:
            self.graph.merged.add(id)
        if id is None:
            id = self._identify(place, weights or self.anchors.get(frame.call))
            flow.add(frame.state, frame.training, label, id)
            repeats = self.ids_at.setdefault(place, set())
            repeats.add(id)
            if weights is None and len(repeats) > 1:
                flow.unrolled |= repeats if len(repeats) == 2 else {id}
        if weights is not None:
            self.anchors[frame.call] = id
        frame.state = id
        return id

    def open(self, scope: Scope) -> tuple[int, Op | None]:
        if self.frame is None:
            id = self._identify("entry", scope.key)
        else:
            has_weights = next(scope.module.parameters(), None) is not None
            id = self._advance(module_label(scope.key), (scope.key,) if has_weights else None)
        parent = self.frame.call if self.frame else None
        whole = whole_module_op(scope.module) if scope.method == "forward" else None
        traced = TracedCall(id, scope.name, parent, whole, scope.method)
        call = self.graph.calls.setdefault(id, traced)
        call.in_eval |= self.in_eval
        self.anchors.pop(id, None)
        return id, call.whole

    def _node(self, id: int, name: str, op: Op | None = None) -> Node:
        if id not in self.graph.nodes:
            call = self.frame.call if self.frame else None
            traced_call = None if call is None else self.graph.calls[call]
            self.graph.nodes[id] = Node(id, name, op, traced_call, self.op_counts[call, name])
            self.op_counts[call, name] += 1
        self.graph.nodes[id].in_eval |= self.in_eval
        return self.graph.nodes[id]

    def site(self, function: Callable[..., Any], arguments: Arguments, label: str) -> Any:
        assert self.frame is not None
        op = arguments.op
        weights = None
        tensors = tensors_in((arguments.args, arguments.kwargs))
        reads = self._read(arguments.operands(), tensors)
        if op.role in ("weighted", "recurrent") and not in_func_transform():
            known = [(self.origins.of(t).weight, t) for t in tensors]
            weights = tuple((name, t.storage_offset()) for name, t in known if name) or None
        node = self._node(self._advance(label, weights), op.name, op)
        inspect_site(node, function, arguments, self.origins, self.frame.scope.module, self.in_eval)
        arguments.use_running_statistics()  # An example of one sample has no batch statistics.
        call = (op.name, function, arguments.args, arguments.kwargs, self.origins)
        formula = formula_of(*call)
        node.affine.add(affine_of(*call))
        result = arguments.call(function)
        node.multiplications += multiplications(function, arguments, result) if self.counts else 0
        return self._record(node, reads, result, formula)

    def passing(self, function: Callable[..., Any], op: Op | None, args: Any, kwargs: Any) -> Any:
        assert self.frame is not None
        name = op.name if op else getattr(function, "__name__", str(function))
        tensors = tensors_read(name, args, kwargs)
        if not tensors and op is not None and op.operands is None:
            tensors = list(self.frame.scope.module.parameters())  # A parametrization reads only these.
        keeps = op is not None and op.role == "keeps_range"
        reads = self._read([t for t in tensors[:1] if keeps and t.is_floating_point()], tensors)
        call = (name, function, args, kwargs, self.origins)
        formula, affine = formula_of(*call), affine_of(*call)
        is_whole_module = op is not None and op.operands is None and inspect.ismethod(function)
        read_inside: list[Any] = list(self.frame.scope.module.parameters()) if is_whole_module else []
        self._read([], read_inside)
        counting = self.counts and (read_inside or ("." in name and re.search("mm|conv", name)))
        result, products = _counted(function, args, kwargs) if counting else (function(*args, **kwargs), 0)
        if not tensors_in(result) and name != "__setitem__" and name not in _EXPOSING:
            return result
        id = self._identify(self.frame.call, self.frame.state, name, _source_location())
        node = self._node(id, name.strip("_"), op if keeps else None)
        node.affine.add(affine)
        node.multiplications += products
        if UNPLANNED.get(function) == "div" and len(args) > 1 and isinstance(args[1], Tensor):
            node.divisors.add(reads[1][1].value[0])
        self._record(node, reads, args[0] if name == "__setitem__" else result, formula)
        return result

    def _read(self, operands: list[Tensor], tensors: list[Tensor]) -> tuple[list[Any], list[Any]]:
        """The origins of an op's operands and of all its tensors, before the op can change them."""
        for tensor in tensors:
            if self.origins.changed_through_alias(tensor):
                before = self.origins.of(tensor)
                node = self._node(self._identify("changed", before.value), "in-place change")
                self._record(node, ([], [replace(before, weight=None)]), tensor)
            if self.in_eval and isinstance(tensor, nn.Parameter) and (name := self.origins.of(tensor).weight):
                self.graph.parameter_sizes[name] = tensor.numel()
        return [self.origins.of(t) for t in operands], [self.origins.of(t) for t in tensors]

    def _record(
        self, node: Node, reads: tuple[list[Any], list[Any]], result: Any, formula: Formula | None = None
    ) -> Any:
        """Connects the node to the origins that `_read` gave, and makes it the origin of its result."""
        operands, sources = reads
        for origin in sources:
            node.sources.add(origin.value[0])
            self.graph.nodes[origin.value[0]].users.add(node.id)
        if self.in_eval:
            node.inputs += [set() for _ in operands[len(node.inputs) :]]
            for values, origin in zip(node.inputs, operands, strict=False):
                values.add(origin.value)
        node.constant = bool(sources) and all(origin.weight is not None for origin in sources)
        weight = max((origin.weight for origin in sources), key=self.origins.rank) if node.constant else None
        outputs = tensors_in(result)
        node.single_output = isinstance(result, Tensor) and result.is_floating_point()
        node.dimensions = outputs[0].dim() if any(t.is_floating_point() for t in outputs) else 0
        if outputs and self.in_eval and not outputs[0].is_nested:
            node.shape = tuple(outputs[0].shape)
        for index, tensor in enumerate(outputs):
            unchanged = node.role == "keeps_range" and weight is not None and tensor in self.origins.known
            if not unchanged:
                self.origins.set(tensor, (node.id, index), weight, formula if node.constant else None)
        return result
