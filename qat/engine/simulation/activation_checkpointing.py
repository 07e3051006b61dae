"""Makes activation checkpointing recompute what the forward pass computed.

A checkpointed function runs again during backward, outside the module that called it, so its ops would
lose their sites. torch has no hook for that moment, hence the two wrappers here.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils import checkpoint

from qat.engine.intercept.scope import current
from qat.engine.simulation.forward import Run


def _resuming(function: Callable[..., Any]) -> Callable[..., Any]:
    walker = current.walker
    if not isinstance(walker, Run):
        return function
    start = walker.snapshot()

    def recompute(*args: Any, **kwargs: Any) -> Any:
        resumed = start.snapshot()
        if resumed.frame is not None:
            resumed.frame.note_from_input((args, kwargs))  # They are copies of those in the forward pass.
        return resumed.within(function, *args, **kwargs)

    return recompute


@functools.cache
def install() -> None:
    """Outside a prepared model's forward pass, the wrappers change nothing."""
    reentrant_forward = checkpoint.CheckpointFunction.forward
    frame_init = checkpoint._CheckpointFrame.__init__

    @functools.wraps(reentrant_forward)
    def forward(ctx: Any, run_function: Callable[..., Any], *args: Any) -> Any:
        resuming = _resuming(run_function)
        outputs = reentrant_forward(ctx, run_function, *args)
        ctx.run_function = resuming
        return outputs

    @functools.wraps(frame_init)
    def init(self: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        frame_init(self, _resuming(recompute_fn), *args, **kwargs)

    checkpoint.CheckpointFunction.forward = staticmethod(forward)  # type: ignore[method-assign]
    checkpoint._CheckpointFrame.__init__ = init  # type: ignore[method-assign]
