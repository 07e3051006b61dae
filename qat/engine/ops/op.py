"""What a row of the op table says, and the arguments of one call of such an op."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from qat.config.runtimes import Kind

Role = Literal[
    "weighted",  # has a weight to quantize
    "recurrent",  # has several weights, and inner values that can have ranges
    "batch_norm",  # folds into the layer before it
    "clamp",  # ReLU and ReLU6: fuse into the quantizer of the op before them
    "own_range",  # makes new values, so its output has a range of its own
    "keeps_range",  # only moves or selects values, so its output stays on its input's grid
    "composite",  # runs as its `decomposition`
    "float",
]

#: Other names by which torch takes an argument.
_ALIASES = {"input": ("self",), "other": ("mat2",)}


@dataclass(frozen=True)
class Weighted:
    """What the engine must know about an op that has a weight. Nothing else tests such an op's name."""

    kind: Kind
    #: The names of the op's parameters for the input, the weight and the bias.
    input: str = "input"
    weight: str = "weight"
    bias: str = "bias"
    #: The weight's axis that counts output channels. With that swapped to the front, axis 1 counts input channels.
    weight_axis: int = 0
    #: Where the input and the output have their channels, counted from the end. None stands for torch's usual place:
    #: last in a product or a lookup, and right after the batch in a convolution.
    channel_axis: int | None = None
    #: Whether either operand may be the weight, as in `matmul`.
    either_side: bool = False
    #: Whether the product may run over any axes, and its weight have any rank. See `contraction.py`.
    contracts: bool = False
    #: The parameter that is added to such a product's result, in float.
    addend: str | None = None
    #: Whether a lookup sums its rows, as `embedding_bag` does.
    sums_rows: bool = False

    def channels_at(self, weight_rank: int) -> int:
        """The output's channel axis, counted from the end."""
        return self.channel_axis or (-1 if self.kind in ("product", "lookup") else 1 - weight_rank)

    @property
    def is_usual_convolution(self) -> bool:
        """Whether it is laid out as `conv2d` is. Equalization and GPTQ know only that layout."""
        return self.kind == "convolution" and self.weight_axis == 0 and self.channel_axis is None


@dataclass(frozen=True)
class Recurrent:
    """What the engine must know about a recurrent op."""

    #: A key of `numerics.cells.GATES`.
    cell: str
    #: Whether the op runs a single time step, as `lstm_cell` is.
    single_step: bool


@dataclass(frozen=True, eq=False)
class Op:
    """A row of the op table: one op, with all the torch functions and methods that compute it."""

    name: str
    role: Role
    functions: tuple[Callable[..., Any], ...] = ()
    #: The names of the leading parameters, in order.
    parameters: tuple[str, ...] = ("input",)
    #: The parameters that take activations. None stands for all of them.
    operands: tuple[str, ...] | None = ("input",)
    #: One of these two is set for the role of the same name.
    weighted: Weighted | None = None
    recurrent: Recurrent | None = None
    #: Its result is a new tensor that its backward does not read, so it may be quantized in place.
    fresh: bool = False
    #: The range of its output, if that is known without observing, as for a sigmoid.
    fixed_range: tuple[float, float] | None = None
    #: Inputs below this all give the same result, to within rounding, so their range can stop here.
    flat_below: float | None = None
    #: The same for inputs above this.
    flat_above: float | None = None
    #: For equalization, whose factors `e` are per channel. Whether `f(x / e) = f(x) / e`.
    commutes_with_factors: bool = False
    #: Whether it leaves each value in its channel, as long as the first two sizes stay the same.
    keeps_channels: bool = False
    #: Whether its output lies between 0 and 1 and scales another tensor, as in squeeze-and-excitation.
    is_gate: bool = False
    #: For a function with several rows: whether this row applies to a call.
    applies: Callable[["Arguments"], bool] | None = None
    #: For a composite op: a function that computes it from other ops of the table.
    decomposition: Callable[..., Any] | None = None
    #: By a parameter's name: its position.
    positions: dict[str, int] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "positions", {name: index for index, name in enumerate(self.parameters)})


class Arguments:
    """A call's arguments by name, however they were passed."""

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, list(args), dict(kwargs)

    def _place(self, name: str) -> tuple[Any, Any]:
        if (position := self.op.positions.get(name)) is not None and position < len(self.args):
            return self.args, position
        for alias in _ALIASES.get(name, ()):
            if alias in self.kwargs:
                return self.kwargs, alias
        return self.kwargs, name

    def get(self, name: str, default: Any = None) -> Any:
        if (position := self.op.positions.get(name)) is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(self._place(name)[1], default) if self.kwargs else default

    def set(self, name: str, value: Any) -> None:
        holder, key = self._place(name)
        holder[key] = value

    def slots(self) -> list[tuple[Any, Any]]:
        """Where each float activation sits, as (container, key). Integer and boolean tensors are left out."""
        places: list[tuple[Any, Any]]
        if self.op.operands is None:
            places = [(self.args, i) for i in range(len(self.args))] + [(self.kwargs, k) for k in self.kwargs]
        else:
            places = [self._place(name) for name in self.op.operands]
        slots: list[tuple[Any, Any]] = []
        for holder, key in places:
            value = holder[key] if holder is self.args else holder.get(key)
            if isinstance(value, Tensor):
                if value.dtype.is_floating_point:
                    slots.append((holder, key))
            elif type(value) in (list, tuple) and any(isinstance(x, Tensor) for x in value):
                items = holder[key] = list(value)
                slots += [(items, i) for i, x in enumerate(items) if isinstance(x, Tensor) and x.is_floating_point()]
        return slots

    def has_activation(self) -> bool:
        """Arithmetic on scalars, as on losses, and on integers is never a site."""
        for holder, key in self.slots():  # noqa: SIM110  (A generator would take longer than the test.)
            if holder[key].ndim:
                return True
        return False

    def use_running_statistics(self) -> None:
        """Makes a batch norm that has some use them. Any other op stays as it is."""
        if self.op.role == "batch_norm" and self.get("running_mean") is not None:
            self.set("training", False)

    def operands(self) -> list[Tensor]:
        return [holder[key] for holder, key in self.slots()]

    def call(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)
