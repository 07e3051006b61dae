"""Adding a user's op or module to the op table."""

from typing import Any, Literal

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import wrap_torch_function

from qat.config.qconfig import Activations
from qat.engine.ops.op import Op
from qat.engine.ops.table import BY_MODULE_TYPE, add_row
from qat.support.errors import ConfigError, require_one_of
from qat.support.pytree import tensors_in
from qat.support.torch_private import name_of, overloads_of

OPAQUE = Op("opaque", "float", operands=None)
_OPAQUE_FLAG = "_qat_opaque"

# A parametrization computes a weight, and the result is quantized where it is used.
BY_MODULE_TYPE[ParametrizationList] = OPAQUE


def register_op(
    target: Any,
    role: Literal["own_range", "keeps_range", "float"] = "own_range",
    *,
    fixed_range: tuple[float, float] | None = None,
) -> Any:
    """Treats a module class or a function as a single op, whose inside runs in float. Call it before `prepare`.

    Args:
        target: A module class or a function.
        role: `own_range` quantizes its inputs and its output. `keeps_range` says that it only moves or selects values,
            so its output stays on its input's grid. `float` leaves it in float.
        fixed_range: The output's `(low, high)` under `own_range`, in place of observing it.

    Returns:
        The class, or a wrapper of the function, so that this works as a decorator. A plain Python function is seen only
            when it is called through that wrapper.

    Example:
        >>> import qat, torch
        >>> @qat.register_op
        ... def squared_relu(x):
        ...     return torch.relu(x) ** 2
    """
    require_one_of("role", role, ("own_range", "keeps_range", "float"))
    Activations(fixed_range=fixed_range)  # Raises if the range is invalid.
    if not callable(target) or isinstance(target, nn.Module):
        raise ConfigError(f"register_op takes a module class or a function, not {type(target).__name__}.")
    name = name_of(target)
    if isinstance(target, type):
        BY_MODULE_TYPE[target] = Op(name, role, operands=None, fixed_range=fixed_range)
        return target
    visible = wrap_torch_function(lambda *args, **kwargs: tensors_in((args, kwargs)))(target)
    add_row(Op(name, role, (visible, *overloads_of(target)), operands=None, fixed_range=fixed_range))
    return visible


def mark_opaque(module: Any) -> Any:
    """Runs a module in float, without tracing the ops inside it. Call it before `prepare`.

    Args:
        module: A module, or a class to mark all its instances. It is returned, so this works as a class decorator.

    Example:
        >>> import qat, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), qat.mark_opaque(torch.nn.Linear(8, 2)))
        >>> model = qat.prepare(model, example_inputs=torch.randn(4, 8))
    """
    if isinstance(module, type):
        BY_MODULE_TYPE[module] = OPAQUE
    else:
        setattr(module, _OPAQUE_FLAG, True)
    return module


def whole_module_op(module: nn.Module) -> Op | None:
    """The op that stands for the whole of this module's forward, if there is one."""
    if getattr(module, _OPAQUE_FLAG, False):
        return OPAQUE
    return next((BY_MODULE_TYPE[kind] for kind in type(module).__mro__ if kind in BY_MODULE_TYPE), None)
