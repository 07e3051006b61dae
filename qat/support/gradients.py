"""Runs a model that takes gradients inside its own `forward`, as one that predicts forces from an energy does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat.support.pytree import map_tensors


def differentiably(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Makes the call with gradients on for its float inputs, even where the caller has them off."""
    if torch.is_grad_enabled():
        return call(args, kwargs)
    with torch.inference_mode(False), torch.enable_grad():
        inputs = map_tensors(lambda x: x.detach().clone().requires_grad_(x.is_floating_point()), (args, kwargs))
        return map_tensors(Tensor.detach, call(*inputs))
