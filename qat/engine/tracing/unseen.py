"""Finds what the model does out of the tracer's sight: in TorchScript, and in kernels of its own."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from qat.engine.intercept.mode import Walker
from qat.engine.intercept.scope import Scope
from qat.engine.intercept.site_lookup import module_label
from qat.engine.ops.op import Arguments, Op
from qat.engine.tracing.graph import Graph
from qat.support.pytree import map_tensors, opened, tensors_in
from qat.support.torch_private import TorchDispatchMode


class SeeingBelow(TorchDispatchMode):
    """Passes the ops that bypass Python, as TorchScript's do, on to the walker. It makes every op slower."""

    def __init__(self, walker: Walker) -> None:
        super().__init__()
        self.walker = walker

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.walker.__torch_function__(func, types, args, kwargs)


class Decoys(Walker):
    """A float pass in which the given layers return NaNs, and every op in sight gets the true values in their place.

    Folding changes what a layer returns, so it is right only if this pass gives the model's usual outputs.
    """

    def __init__(self, graph: Graph, layers: Collection[int]) -> None:
        super().__init__(self, graph.caching)
        self.graph, self.layers = graph, layers
        self.entries = {call.module: call.id for call in graph.calls.values() if call.parent is None}
        #: By decoy, for as long as the model holds that: the true result.
        self.true: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def _unmasked(self, value: Any) -> Any:
        return map_tensors(lambda x: self.true.get(x, x), value) if self.true else value

    def begin(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._unmasked(self.within(self.enter, scope, args, kwargs))

    def open(self, scope: Scope) -> tuple[int | None, Op | None]:
        frame = self.frame
        id = self.entries.get(scope.name) if frame is None else frame.advance(self.graph.flow, module_label(scope.key))
        return id, None if id is None else self.graph.calls[id].whole

    def site(self, function: Callable[..., Any], arguments: Arguments, label: str) -> Any:
        is_chosen = self.frame is not None and self.frame.advance(self.graph.flow, label) in self.layers
        result = self.passing(function, None, arguments.args, arguments.kwargs)
        if not is_chosen:
            return result
        decoy = torch.full_like(result, math.nan)
        self.true[decoy] = result
        return decoy

    def passing(self, function: Callable[..., Any], op: Op | None, args: Any, kwargs: Any) -> Any:
        true_args, true_kwargs = self._unmasked((args, kwargs))
        return function(*true_args, **true_kwargs)


def _same(first: Any, second: Any, exactly: bool) -> bool:
    pairs = zip(tensors_in(opened(first)), tensors_in(opened(second)), strict=False)
    dense = ((a, b) for a, b in pairs if a.layout == torch.strided and not (a.is_meta or a.is_nested))
    if exactly:
        return all(a.shape == b.shape and bool(a.isclose(b, 1e-3, 1e-5, equal_nan=True).all()) for a, b in dense)
    return all(int(a.isnan().sum()) == int(b.isnan().sum()) for a, b in dense)


def mark_read_unseen(graph: Graph, run: Callable[[Walker], Any], usual: tuple[Any, Any]) -> None:
    """Checks in float each layer that could fold. `usual` has the outputs of two plain passes."""
    is_repeatable = _same(*usual, exactly=True)

    def search(layers: list[int]) -> None:
        try:
            if not layers or _same(run(Decoys(graph, set(layers))), usual[1], is_repeatable):
                return
        except Exception:  # The model's own reaction to a NaN, of any kind.
            pass
        if len(layers) == 1:
            graph.nodes[layers[0]].is_read_unseen = True
            return
        search(layers[: len(layers) // 2])
        search(layers[len(layers) // 2 :])

    followed = (node for node in graph.nodes.values() if node.weight and node.in_eval and len(node.users) == 1)
    search([n.id for n in followed if (user := graph.users(n)[0]).batch_norm or any(user.affine)])
