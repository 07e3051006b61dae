"""`QConfig`: how one layer's weights and activations are quantized."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from qat.support.errors import ConfigError, require_one_of

#: `auto` is dynamic for recurrent layers and behind a gated product, weight-only for convolutions that int8 would slow
#: down, and else static.
Scheme = Literal["auto", "static", "dynamic", "weight_only", "float16"]
ActivationObserver = Literal["moving_average", "min_max", "learned"]
WeightObserver = Literal["current", "moving_average", "min_max", "learned"]
Calibration = Literal["mse", "percentile", "min_max"]
#: At this many bits or fewer, where a range is clipped matters so much that ranges are learned by default.
FEW_BITS = 4
#: The values inside a static recurrent layer that can have a qconfig of their own.
PARTS = ("linear_output", "sigmoid", "tanh", "cell_state", "hidden_state")


def _check_grid(kind: str, bits: int, most: int, momentum: float, limits: tuple[int, int] | None) -> None:
    if not isinstance(bits, int) or not 2 <= bits <= most:
        raise ConfigError(f"{kind}_bits={bits!r} is not allowed. Use a whole number from 2 to {most}.")
    if not 0 < momentum <= 1:
        raise ConfigError(f"momentum={momentum!r} is not allowed. Use a value above 0 and up to 1.")
    if limits is not None and not (limits[0] <= 0 < limits[1] and limits[1] - limits[0] < 2**most):
        raise ConfigError(f"{kind} limits={limits!r} must include 0 and hold at most {2**most} integers.")


@dataclass(frozen=True)
class Activations:
    """How a layer's inputs and outputs are quantized. Each tensor has one scale and one zero point."""

    observer: ActivationObserver = "moving_average"
    momentum: float = 0.1
    bits: int = 8
    symmetric: bool = False
    #: The output's range, if it should not be observed.
    fixed_range: tuple[float, float] | None = None
    #: The exact integer range, in place of `bits`. It counts from the zero point if symmetric.
    limits: tuple[int, int] | None = None
    calibration: Calibration = "mse"
    #: Whether calibration may equalize the channels, with per-channel factors that the neighbouring layers absorb.
    equalize: bool = True

    def __post_init__(self) -> None:
        require_one_of("observer", self.observer, get_args(ActivationObserver))
        require_one_of("calibration", self.calibration, get_args(Calibration))
        _check_grid("activation", self.bits, 16, self.momentum, self.limits)
        if self.fixed_range is not None:
            low, high = self.fixed_range
            if not (low <= 0 <= high and low < high and math.isfinite(high - low)):
                raise ConfigError(f"fixed_range={self.fixed_range!r} must be (low, high), finite, around 0.")

    @property
    def integer_range(self) -> tuple[int, int]:
        half = 2 ** (self.bits - 1)
        return self.limits or ((-half, half - 1) if self.symmetric else (0, 2 * half - 1))

    @property
    def steps(self) -> int:
        """The number of intervals on the grid, which is one less than its levels: 255 for 8 bits."""
        low, high = self.integer_range
        return high - low

    @property
    def wide(self) -> bool:
        """Whether it takes more than 8 bits, for which CPU runtimes have no integer kernels."""
        return self.steps > 255


@dataclass(frozen=True)
class Weights:
    """How a layer's weight is quantized. It is always symmetric, so the zero point is 0.

    The `current` observer takes the weight's absmax anew in each forward pass.
    """

    observer: WeightObserver = "current"
    momentum: float = Activations.momentum
    bits: int = 8
    per_channel: bool = True
    #: The exact integer range, in place of `bits` and of the target's cap.
    limits: tuple[int, int] | None = None
    #: Whether calibration applies bias correction, which removes the mean error of each output channel.
    correct_bias: bool = True
    #: Whether calibration chooses with GPTQ which way each weight rounds.
    tune_rounding: bool = True
    #: Input channels per group. A group's scale is a whole multiple of its row's, so int8 kernels still apply.
    group_size: int | None = None
    #: The largest integer that a grouped weight may reach when it is expressed in its row's scale.
    group_peak: int = 127

    def __post_init__(self) -> None:
        if (size := self.group_size) is not None and not (isinstance(size, int) and size > 0):
            raise ConfigError(f"group_size={size!r} is not allowed. Use a whole number from 1 up.")
        if size is not None and (self.bits > 6 or not self.per_channel):
            raise ConfigError("group_size needs per-channel weights of at most 6 bits. Add weight_bits=4.")
        require_one_of("weight_observer", self.observer, get_args(WeightObserver))
        _check_grid("weight", self.bits, 8, self.momentum, self.limits)
        if self.limits is not None and not (-128 <= self.limits[0] < 0 and self.limits[1] <= 127):
            raise ConfigError(f"weight limits={self.limits!r} must be signed and lie within (-128, 127).")

    @property
    def integer_range(self) -> tuple[int, int]:
        peak = 2 ** (self.bits - 1) - 1
        return self.limits or (-peak, peak)

    @property
    def multiples(self) -> int:
        """How many different magnitudes the scales of one row's groups can have."""
        return 1 if self.group_size is None else self.group_peak // max(map(abs, self.integer_range))

    @property
    def peak(self) -> int:
        """The largest magnitude among the integers that an int8 kernel receives."""
        return max(map(abs, self.integer_range)) * self.multiples

    @property
    def reach(self) -> float:
        """A row's range ends at this many times its scale, on either side of zero."""
        lowest, highest = self.integer_range
        return (highest - lowest) * self.multiples / 2

    @property
    def is_lopsided(self) -> bool:
        """Whether there is one more level below zero than above."""
        return sum(self.integer_range) < 0

    def capped(self, peak: int) -> "Weights":
        """These settings with the integers limited to ±`peak`. Explicit `limits` are left as they are."""
        if self.group_size is not None:
            # 64 overflows no more than 63 does, and holds one more multiple of a power of two.
            return replace(self, group_peak=min(peak + self.is_lopsided, 127))
        if self.limits is not None or self.integer_range[1] <= peak:
            return self
        return replace(self, limits=(-peak, peak))


def all_levels(bits: int) -> tuple[int, int]:
    """With few levels, the one that symmetry leaves out matters. Only a range that may clip can use it."""
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def _weights(bits: int, observer: WeightObserver | None, **settings: Any) -> Weights:
    are_few = bits in range(2, FEW_BITS + 1)
    spec = Weights(observer or ("learned" if are_few else "current"), bits=bits, **settings)
    return replace(spec, limits=all_levels(bits)) if are_few and spec.observer == "learned" else spec


@dataclass(frozen=True)
class QConfig:
    """How a layer is quantized: a scheme, and the settings of its weights and activations.

    `QConfig()` is the default: static int8, but dynamic in recurrent layers and behind a gated product, and weight-only
    in convolutions that int8 would slow down. For anything else, use one of the presets `static`, `dynamic`,
    `weight_only` and `float16`, which fill in the fields.

    Args:
        scheme: `auto`, or the name of a preset.
        activations: How inputs and outputs are quantized. A dynamic layer reads only its `equalize`.
        weights: How the weight is quantized.
        split_gates: Whether each gate of a recurrent layer has its own ranges, for its linear output and its weights.
        parts: The settings of those `PARTS` of a recurrent layer that do not inherit `activations`. None leaves a part
            in float.

    Example:
        >>> import qat
        >>> qat.QConfig().scheme
        'auto'
        >>> qat.QConfig.static(weight_bits=4).weights.integer_range
        (-8, 7)
    """

    scheme: Scheme = "auto"
    activations: Activations = field(default_factory=Activations)
    weights: Weights = field(default_factory=Weights)
    split_gates: bool = False
    parts: tuple[tuple[str, Activations | None], ...] = ()

    def __post_init__(self) -> None:
        require_one_of("scheme", self.scheme, get_args(Scheme))
        for name, spec in self.parts:
            require_one_of("part", name, PARTS)
            if (name, spec) == ("hidden_state", None):
                raise ConfigError("hidden_state feeds an integer product, so it cannot be float. Give it 16 bits.")

    def part(self, name: str) -> Activations | None:
        """The settings of one of the `PARTS`. Only the hidden state, as the layer's output, inherits `fixed_range`."""
        inherited = self.activations if name == "hidden_state" else replace(self.activations, fixed_range=None)
        return dict(self.parts).get(name, inherited)

    @classmethod
    def static(
        cls,
        *,
        activation_bits: int = Activations.bits,
        observer: ActivationObserver | None = None,
        momentum: float = Activations.momentum,
        symmetric: bool = Activations.symmetric,
        fixed_range: tuple[float, float] | None = None,
        calibration: Calibration | None = None,
        equalize: bool = Activations.equalize,
        weight_bits: int = Weights.bits,
        per_channel: bool = Weights.per_channel,
        group_size: int | None = None,
        weight_observer: WeightObserver | None = None,
        correct_bias: bool = Weights.correct_bias,
        tune_rounding: bool = Weights.tune_rounding,
        split_gates: bool = False,
        **parts: "QConfig | None",
    ) -> "QConfig":
        """Integer weights and activations, with activation ranges that are found in training.

        This is the only scheme that makes convolutions faster.

        Args:
            activation_bits: From 2 to 16. Above 8, the layers that read the activation run in float.
            observer: How activation ranges follow the data: `moving_average`, `min_max` or `learned` (LSQ+). The
                default is `learned` at 4 bits or fewer, and `moving_average` above.
            momentum: The weight of the newest batch in the moving average.
            symmetric: Whether activation ranges are centred on zero.
            fixed_range: The output's `(low, high)`, in place of observing it.
            calibration: Where calibration ends a range: at the least squared error (`mse`), at the `percentile` that
                clips 0.01% on each side, or at the extremes (`min_max`). The default is `mse`, or `min_max` with the
                observer of that name.
            equalize: Whether calibration may rescale channels, so that small ones use more of the grid.
            weight_bits: From 2 to 8. Weights of up to 4 bits are stored packed.
            per_channel: Whether a weight has a scale for each output channel, or one for the whole tensor.
            group_size: Gives each group of this many inputs its own scale. It needs per-channel weights of at most 6
                bits.
            weight_observer: `current` (the absmax in each forward pass), `moving_average`, `min_max` or `learned`
                (LSQ). The default is `learned` at 4 bits or fewer, and `current` above.
            correct_bias: Whether calibration removes the mean error of each output channel.
            tune_rounding: Whether calibration rounds the weights with GPTQ.
            split_gates: Whether each gate of a recurrent layer has its own ranges.
            **parts: A static qconfig, or None for float, for a value inside a recurrent layer: `linear_output`,
                `sigmoid`, `tanh`, `cell_state` or `hidden_state`. The last cannot be float.

        Example:
            >>> import qat
            >>> four_bit = qat.QConfig.static(weight_bits=4, group_size=32)
            >>> lstm = qat.QConfig.static(cell_state=qat.QConfig.static(activation_bits=16))
        """
        for name, part in parts.items():
            require_one_of("argument", name, (*PARTS, *cls.static.__annotations__.keys() - {"parts", "return"}))
            if part is not None and getattr(part, "scheme", None) not in ("auto", "static"):
                raise ConfigError(f"{name}={part!r} is not allowed. Use qat.QConfig.static(...), or None for float.")
        bounds: Any = None if fixed_range is None else tuple(fixed_range)
        observer = observer or ("learned" if activation_bits in range(FEW_BITS + 1) else "moving_average")
        calibration = calibration or ("min_max" if observer == "min_max" else "mse")
        tuned = {"correct_bias": correct_bias, "tune_rounding": tune_rounding}
        return cls(
            "static",
            Activations(observer, momentum, activation_bits, symmetric, bounds, None, calibration, equalize),
            _weights(
                weight_bits, weight_observer, momentum=momentum, per_channel=per_channel, group_size=group_size, **tuned
            ),
            split_gates,
            tuple((name, part.activations if part else None) for name, part in sorted(parts.items())),
        )

    @classmethod
    def dynamic(
        cls,
        *,
        equalize: bool = Activations.equalize,
        weight_bits: int = Weights.bits,
        per_channel: bool = Weights.per_channel,
        group_size: int | None = None,
        weight_observer: WeightObserver | None = None,
        correct_bias: bool = Weights.correct_bias,
        tune_rounding: bool = Weights.tune_rounding,
        split_gates: bool = False,
    ) -> "QConfig":
        """Integer weights, with each linear layer's input range taken from the batch, at run time too.

        It suits layers whose inputs vary widely. A result then depends on the rest of its batch. Convolutions have no
        such kernel, so they get `weight_only`.

        Args:
            equalize: Whether calibration may rescale the input's channels, so that small ones use more of the grid.
            weight_bits: From 2 to 8.
            per_channel: Whether a weight has a scale for each output channel, or one for the whole tensor.
            group_size: Gives each group of this many inputs its own scale. See `static`.
            weight_observer: How weight scales are found. See `static`.
            correct_bias: Whether calibration removes the mean error of each output channel.
            tune_rounding: Whether calibration rounds the weights with GPTQ.
            split_gates: Whether each gate of a recurrent layer has its own ranges.

        Example:
            >>> import qat, torch
            >>> mapping = qat.QConfigMapping().set_object_type(torch.nn.Linear, qat.QConfig.dynamic())
        """
        tuned = {"correct_bias": correct_bias, "tune_rounding": tune_rounding}
        weights = _weights(weight_bits, weight_observer, per_channel=per_channel, group_size=group_size, **tuned)
        return cls("dynamic", Activations(equalize=equalize), weights, split_gates)

    @classmethod
    def weight_only(cls, **weights: Any) -> "QConfig":
        """Integer weights and float arithmetic: a smaller file at float speed.

        Args:
            **weights: The arguments of `dynamic`, except `equalize`.

        Example:
            >>> import qat
            >>> qconfig = qat.QConfig.weight_only(weight_bits=4, group_size=32)
        """
        if "equalize" in weights:
            raise ConfigError("weight_only rounds no activation, so there is nothing to equalize. Leave equalize out.")
        return replace(cls.dynamic(**weights), scheme="weight_only")

    @classmethod
    def float16(cls) -> "QConfig":
        """Weights stored as fp16, and float arithmetic: half the size at float speed.

        Example:
            >>> import qat
            >>> mapping = qat.QConfigMapping().set_global(qat.QConfig.float16())
        """
        return cls("float16")
