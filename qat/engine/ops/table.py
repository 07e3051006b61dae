"""The op table, which says how each torch function is quantized. Supporting a new op takes one new row."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.engine.ops.attention import multi_head_attention
from qat.engine.ops.op import Arguments, Op, Recurrent, Role, Weighted
from qat.numerics.cells import GATES
from qat.numerics.gates import GATE_RANGE
from qat.support.pytree import tensors_in
from qat.support.torch_private import NN_FUNCTIONS

BY_FUNCTION: dict[Callable[..., Any], list[Op]] = {}
BY_MODULE_TYPE: dict[type, Op] = {}
#: A stored plan names its ops, and finds the rows of those with a weight here.
WEIGHTED_BY_NAME: dict[str, Weighted] = {}
IN_PLACE: set[Callable[..., Any]] = {operator.iadd, operator.imul}


def add_row(op: Op) -> None:
    """Registers an op. If a function has several rows, the latest is tried first."""
    if op.weighted is not None:
        WEIGHTED_BY_NAME[op.name] = op.weighted
    for function in op.functions:
        BY_FUNCTION.setdefault(function, []).insert(0, op)
        name = getattr(function, "__name__", "")
        if name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
            IN_PLACE.add(function)


def _row(name: str, role: Role, parameters: str = "input", also: str = "", **traits: Any) -> None:
    """Adds the functions and tensor methods called `name` or one of `also`, in place or not.

    `parameters` and `also` are names with spaces between them. `traits` are fields of `Op`.
    """
    spellings = [each + suffix for each in (name, *also.split()) for suffix in ("", "_")]
    homes = (torch, F, Tensor, NN_FUNCTIONS, operator)
    found = [getattr(home, each, None) for each in spellings for home in homes]
    # Reading a property, such as `x.T`, reaches the mode as its getter.
    functions = [getattr(f, "__get__") if isinstance(f, type(Tensor.T)) else f for f in found]  # noqa: B009
    callables = [f for f in functions if callable(f) and not isinstance(f, type)]
    add_row(Op(name, role, tuple(dict.fromkeys(callables)), tuple(parameters.split()), **traits))


def _is_nearest(arguments: Arguments) -> bool:
    return arguments.get("mode", "nearest").startswith("nearest")


def _has_axes(arguments: Arguments) -> bool:
    return arguments.get("dim", arguments.get("axis")) is not None


def _has_plain_axes(arguments: Arguments) -> bool:
    dims = arguments.get("dims", 2)
    return isinstance(dims, int) or (not isinstance(dims, Tensor) and all(isinstance(d, list | tuple) for d in dims))


def _einsum_of_list(equation: str, operands: list[Tensor]) -> Tensor:
    return torch.einsum(equation, *operands)


_BINARY: dict[str, Any] = {"operands": ("input", "other"), "fresh": True}

# Ops with a weight
_CONV = "input weight bias stride padding"
_TRANSPOSED = Weighted("transposed_convolution", weight_axis=1)
for _n in "123":
    _row(f"conv{_n}d", "weighted", f"{_CONV} dilation groups", weighted=Weighted("convolution"), fresh=True)
    _row(f"conv_transpose{_n}d", "weighted", f"{_CONV} output_padding groups", weighted=_TRANSPOSED, fresh=True)
_row("linear", "weighted", "input weight bias", weighted=Weighted("product"), fresh=True)
_ADDMM = Weighted("product", input="mat1", weight="mat2", bias="input", weight_axis=1)
_row("addmm", "weighted", "input mat1 mat2", weighted=_ADDMM, operands=("mat1", "mat2"), fresh=True)
_MATMUL = Weighted("product", weight="other", bias="", weight_axis=1, either_side=True, contracts=True)
_row("matmul", "weighted", "input other", "mm __matmul__", weighted=_MATMUL, **_BINARY)
_row("bmm", "weighted", "input other", weighted=_MATMUL, **_BINARY)
_BADDBMM = replace(_MATMUL, input="batch1", weight="batch2", addend="input")
_row("baddbmm", "weighted", "input batch1 batch2", weighted=_BADDBMM, operands=("batch1", "batch2"), fresh=True)
# These two may return a view of an operand, so their result is not fresh.
_ANY_AXES: dict[str, Any] = {"weighted": _MATMUL, "operands": ("input", "other")}
_row("einsum", "weighted", "equation input other", applies=lambda call: len(call.args) == 3, **_ANY_AXES)
_row("einsum", "composite", decomposition=_einsum_of_list, applies=lambda call: isinstance(call.args[-1], list | tuple))
_row("tensordot", "weighted", "input other dims", applies=_has_plain_axes, **_ANY_AXES)
# torch.embedding and its like order their arguments differently, and nn's modules never call them directly.
_LOOKUP: dict[str, Any] = {"parameters": ("input", "weight"), "operands": ()}
add_row(Op("embedding", "weighted", (F.embedding,), weighted=Weighted("lookup"), **_LOOKUP))
add_row(Op("embedding_bag", "weighted", (F.embedding_bag,), weighted=Weighted("lookup", sums_rows=True), **_LOOKUP))
for _cell in GATES:
    for _name, _recurrent in ((_cell, Recurrent(_cell, False)), (f"{_cell}_cell", Recurrent(_cell, True))):
        _functions = (getattr(torch, _name),)
        add_row(Op(_name, "recurrent", _functions, recurrent=_recurrent, applies=lambda call: not call.kwargs))
add_row(Op("attention", "composite", (F.multi_head_attention_forward,), decomposition=multi_head_attention))

# Ops that fuse into the layer before them
_STATISTICS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
add_row(Op("batch_norm", "batch_norm", (F.batch_norm,), _STATISTICS, fresh=True))
_row("relu", "clamp", "input inplace", keeps_channels=True)
_row("relu6", "clamp", "input inplace")
_row("hardtanh", "clamp", "input min_val max_val inplace")

# Ops that make new values. `config/runtimes.py` says which of them have int8 kernels.
for _n in "123":
    _row(f"avg_pool{_n}d", "own_range", commutes_with_factors=True, fresh=True)
    _row(f"adaptive_avg_pool{_n}d", "own_range", commutes_with_factors=True, fresh=True)
_row("add", "own_range", "input other", "iadd __add__ __radd__ __iadd__", commutes_with_factors=True, **_BINARY)
_MUL = "imul multiply __mul__ __rmul__ __imul__"
_row("mul", "own_range", "input other", _MUL, commutes_with_factors=True, **_BINARY)
_row("cat", "own_range", "tensors", "concat concatenate", operands=("tensors",), fresh=True)
# A mean over all axes is a loss or a statistic, so it is not a site.
_row("mean", "own_range", "input dim", fresh=True, applies=_has_axes)
_row("leaky_relu", "own_range", "input negative_slope inplace", commutes_with_factors=True)
_row("elu", "own_range", "input alpha inplace")
for _name, _flat_below in {"hardswish": -3.5, "gelu": -4.0, "silu": -8.0, "mish": -8.0}.items():
    _row(_name, "own_range", "input inplace", flat_below=_flat_below)
for _name in ("layer_norm", "group_norm", "instance_norm", "rms_norm"):
    _row(_name, "own_range")
_row("scaled_dot_product_attention", "own_range", "query key value", operands=("query", "key", "value"))
_row("interpolate", "own_range")

# Bounded ops. Their ranges make the uint8 scale a power of two, as in torch.ao and TensorFlow Lite.
_row("sigmoid", "own_range", fixed_range=GATE_RANGE, flat_below=-8.0, flat_above=8.0, is_gate=True)
_row("hardsigmoid", "own_range", "input inplace", fixed_range=GATE_RANGE, flat_below=-3.1, flat_above=3.1, is_gate=True)
_row("softmax", "own_range", fixed_range=GATE_RANGE)
_row("tanh", "own_range", fixed_range=(-1.0, 127 / 128), flat_below=-4.0, flat_above=4.0)

# Ops that only move or select values
for _n in "123":
    _row(f"max_pool{_n}d", "keeps_range", keeps_channels=True)
    _row(f"adaptive_max_pool{_n}d", "keeps_range", keeps_channels=True)
_row("interpolate", "keeps_range", "input size scale_factor mode", keeps_channels=True, applies=_is_nearest)
_row("pad", "keeps_range", "input pad mode value", applies=lambda arguments: not arguments.get("value"))
# Dropout is the identity in the exported model.
_DROPOUTS = "dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_row("dropout", "keeps_range", also=_DROPOUTS, keeps_channels=True)
for _name in (
    *("view", "view_as", "reshape", "reshape_as", "flatten", "squeeze"),
    *("contiguous", "clone", "to", "type_as", "float"),
):
    _row(_name, "keeps_range", keeps_channels=True)
for _name in (
    *("unflatten", "unsqueeze", "permute", "transpose", "swapaxes", "movedim", "t", "T", "mT", "detach"),
    *("expand", "expand_as", "repeat", "roll", "flip", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("narrow", "select", "index_select", "__getitem__", "chunk", "split", "unbind"),
):
    _row(_name, "keeps_range")


def look_up(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op | None:
    """The row for this call. None if there is none, or if the call writes to `out=`."""
    for op in BY_FUNCTION.get(function, ()):
        if op.applies is None or op.applies(Arguments(op, args, kwargs)):
            return None if kwargs.get("out") is not None else op
    return None


def tensors_read(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values the op reads. From some of their arguments, ops take only a shape or a dtype."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    tensors = tensors_in((args, kwargs))
    return tensors[:1] if name in ("view_as", "reshape_as", "expand_as", "type_as", "to") else tensors


def op_names() -> set[str]:
    return {op.name for rows in BY_FUNCTION.values() for op in rows}


def clamp_bounds(arguments: Arguments) -> tuple[float, float]:
    if arguments.op.name == "hardtanh":
        return float(arguments.get("min_val", -1.0)), float(arguments.get("max_val", 1.0))
    return 0.0, 6.0 if arguments.op.name == "relu6" else float("inf")
