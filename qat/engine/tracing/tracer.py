"""Runs the examples in eval and in train mode, and records the graph."""

import functools
import gc
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from qat.engine.intercept.mode import Walker
from qat.engine.intercept.scope import Scope, following
from qat.engine.intercept.site_lookup import module_label
from qat.engine.ops.custom import whole_module_op
from qat.engine.ops.op import Arguments, Op
from qat.engine.ops.table import tensors_read
from qat.engine.tracing.caches import SiteLog, differing_scopes
from qat.engine.tracing.graph import Graph, Node, TracedCall
from qat.engine.tracing.op_facts import inspect_site
from qat.engine.tracing.origins import CONSTANT, Origins
from qat.support.eager import eagerly
from qat.support.errors import ConfigError, QatError, first_line
from qat.support.examples import Example
from qat.support.preserve import leaving_no_mark
from qat.support.pytree import named_tensors, tensors_in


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

    def __init__(self, root: nn.Module, caching: frozenset[str]) -> None:
        super().__init__(self, caching)
        self.graph = Graph({CONSTANT: Node(CONSTANT, "constant", constant=True)}, caching=caching)
        self.origins = Origins(root)
        self.in_eval = True
        self.ids = itertools.count(1)
        self.identities: dict[Any, int] = {}
        #: By place in the source: the site or call ids that it has produced.
        self.ids_at: dict[Any, set[int]] = {}
        #: For each call, its latest site or call id that had weights. The ops after it belong to that layer.
        self.anchors: dict[int | None, int] = {}
        self.op_counts: Counter[tuple[int | None, str]] = Counter()

    def begin(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for path, tensor in named_tensors((args, kwargs)):
            node = self._node(self._identify("input", scope.key, path), "input")
            self.origins.set(tensor, (node.id, 0))
        output = self.within(self.enter, scope, args, kwargs)
        for tensor in tensors_in(output):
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
        id = flow.edges.get((frame.state, frame.training, label))
        if id is None:
            place = (frame.call, label, _source_location())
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
        if op.role in ("weighted", "recurrent"):
            known = [(self.origins.of(t).weight, t) for t in tensors]
            weights = tuple((name, t.storage_offset()) for name, t in known if name) or None
        node = self._node(self._advance(label, weights), op.name, op)
        inspect_site(node, function, arguments, self.origins, self.frame.scope.module, self.in_eval)
        if op.role == "batch_norm" and arguments.get("running_mean") is not None:
            arguments.set("training", False)  # An example of one sample has no batch statistics.
        reads = self._read(arguments.operands(), tensors)
        return self._record(node, reads, arguments.call(function))

    def passing(self, function: Callable[..., Any], op: Op | None, args: Any, kwargs: Any) -> Any:
        assert self.frame is not None
        name = op.name if op else getattr(function, "__name__", str(function))
        tensors = tensors_read(name, args, kwargs)
        if not tensors and op is not None and op.operands is None:
            tensors = list(self.frame.scope.module.parameters())  # A parametrization reads only these.
        keeps = op is not None and op.role == "keeps_range"
        reads = self._read([t for t in tensors[:1] if keeps and t.is_floating_point()], tensors)
        result = function(*args, **kwargs)
        if not tensors_in(result) and name != "__setitem__":
            return result
        id = self._identify(self.frame.call, self.frame.state, name, _source_location())
        node = self._node(id, name.strip("_"), op if keeps else None)
        self._record(node, reads, args[0] if name == "__setitem__" else result)
        return result

    def _read(self, operands: list[Tensor], tensors: list[Tensor]) -> tuple[list[Any], list[Any]]:
        """The origins of an op's operands and of all its tensors, before the op can change them."""
        for tensor in tensors:
            if self.origins.changed_through_alias(tensor):
                before = self.origins.of(tensor)
                node = self._node(self._identify("changed", before.value), "in-place change")
                self._record(node, ([], [before]), tensor)
        return [self.origins.of(t) for t in operands], [self.origins.of(t) for t in tensors]

    def _record(self, node: Node, reads: tuple[list[Any], list[Any]], result: Any) -> Any:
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
                self.origins.set(tensor, (node.id, index), weight)
        return result


def trace(root: nn.Module, modules: dict[str, nn.Module], examples: Sequence[Example]) -> Graph:
    """The graph of `modules`, which are submodules of `root`, over calls of `root` on the examples."""

    def run_examples(walker: SiteLog | Tracer, mode: str) -> None:
        root.train(mode == "train")
        try:
            with following(walker, modules):
                for example in examples:
                    example.placed_like(root)(root)
        except QatError:
            raise
        except Exception as error:
            raise ConfigError(
                f"The model fails on the example in {mode} mode ({first_line(error)}). "
                "Give example inputs that it runs on in both modes."
            ) from error

    with torch.inference_mode(False), torch.no_grad(), eagerly(), leaving_no_mark(root) as untouched:
        # Lazy modules and caches run ops the first time that they never run again.
        first_call, later_call = SiteLog(), SiteLog()
        run_examples(first_call, "eval")
        untouched.keep_new_layers()
        run_examples(later_call, "eval")

        tracer = Tracer(root, differing_scopes(first_call, later_call))
        run_examples(tracer, "eval")
        tracer.note_kept_results()
        tracer.in_eval = False
        run_examples(tracer, "train")
        tracer.note_kept_results()
        if tracer.caching:
            untouched.restore()
            run_examples(tracer, "eval")  # The user's own first call will be like this one.
    return tracer.graph
