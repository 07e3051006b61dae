"""Makes activation checkpointing recompute what the forward pass computed.

A checkpointed function runs again during backward, outside the module that called it. Its ops would lose their sites.
"""

import functools
from collections.abc import Callable
from typing import Any

from qat.engine.intercept.scope import current
from qat.engine.simulation.forward import ForwardPass
from qat.support.pytree import tensors_in
from qat.support.torch_private import wrap_recomputation


def _in_the_same_place(function: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(current.walker, ForwardPass):
        return function
    current.walker.checkpointed = frozenset(current.walker.folded)
    start = current.walker.for_recomputation()

    def recompute(*args: Any, **kwargs: Any) -> Any:
        again = start.for_recomputation()  # Backward may run more than once.
        if again.frame is not None:
            again.frame.note_from_input((args, kwargs))  # They are copies of those in the forward pass.
        if again.carried:
            memory = {(x.data_ptr(), x.shape) for x in again.carried}
            again.carried += [x for x in tensors_in((args, kwargs)) if (x.data_ptr(), x.shape) in memory]
        return again.within(function, *args, **kwargs)

    return recompute


@functools.cache
def install() -> None:
    """Patches torch's checkpointing, once. Outside a prepared model's forward pass, this changes nothing."""
    wrap_recomputation(_in_the_same_place)
