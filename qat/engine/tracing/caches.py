"""Finds the modules whose first call differs from later ones, as when it fills a table of rotary embeddings."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from qat.engine.intercept.mode import Walker
from qat.engine.intercept.scope import Scope
from qat.engine.intercept.site_lookup import module_label
from qat.engine.ops.custom import whole_module_op
from qat.engine.ops.op import Arguments, Op
from qat.support.pytree import tensors_in


class SiteLog(Walker):
    """Lists, for each scope, the ops that could be sites and the children that it calls."""

    def __init__(self) -> None:
        super().__init__(self)
        self.labels: dict[str, list[str]] = defaultdict(list)
        #: The tensors that ops have read. Those that outlive the pass are constants.
        self.read: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.takes_gradients = False

    def begin(self, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.within(self.enter, scope, args, kwargs)

    def _log(self, label: str) -> None:
        if self.frame is not None:
            self.labels[self.frame.scope.key].append(label)

    def open(self, scope: Scope) -> tuple[None, Op | None]:
        self._log(module_label(scope.key))
        return None, whole_module_op(scope.module) if scope.method == "forward" else None

    def site(self, function: Callable[..., Any], arguments: Arguments, label: str) -> Any:
        self._log(label)
        arguments.use_running_statistics()
        return self.passing(function, None, arguments.args, arguments.kwargs)

    def passing(self, function: Callable[..., Any], op: Op | None, args: Any, kwargs: Any) -> Any:
        self.takes_gradients |= function is torch.autograd.grad
        for tensor in tensors_in((args, kwargs)):
            if not isinstance(tensor, torch.nn.Parameter):
                self.read[tensor] = None
        return function(*args, **kwargs)


def differing_scopes(first: SiteLog, later: SiteLog) -> frozenset[str]:
    """The keys of the scopes that ran different ops in the two passes."""
    return frozenset(key for key in {*first.labels, *later.labels} if first.labels[key] != later.labels[key])
