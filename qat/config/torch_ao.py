"""Translates torch.ao's qconfigs into ours. One that has no exact equivalent is refused, with the reason."""

from typing import Any

import torch

from qat.config.qconfig import Activations, QConfig, Weights
from qat.support.errors import ConfigError

_OBSERVERS: dict[str, Any] = {
    "MinMaxObserver": "min_max",
    "PerChannelMinMaxObserver": "min_max",
    "MovingAverageMinMaxObserver": "moving_average",
    "MovingAveragePerChannelMinMaxObserver": "moving_average",
}
_FAKE_QUANTS = ("FakeQuantize", "FusedMovingAvgObsFakeQuantize", "FixedQParamsFakeQuantize")
_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)
_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric, torch.per_channel_affine_float_qparams)


def translate_qconfig(qconfig: Any) -> QConfig | None:
    if qconfig is None or isinstance(qconfig, QConfig):
        return qconfig
    if not (hasattr(qconfig, "activation") and hasattr(qconfig, "weight")):
        raise ConfigError(f"{qconfig!r} is not a qconfig. Use qat.QConfig.static(), a torch.ao one, or None.")
    activation, weight = _observer(qconfig.activation), _observer(qconfig.weight)
    if _name(activation) == "ReuseInputObserver":
        return QConfig.static()  # Shape ops keep their input's grid under any static qconfig.
    if weight.dtype == torch.float16:
        return QConfig.float16()
    if getattr(activation, "is_dynamic", False):
        return QConfig("dynamic", _dynamic(activation), _weights(weight))
    if _name(activation) == "PlaceholderObserver" and activation.dtype == torch.float32:
        return QConfig("weight_only", weights=_weights(weight))
    # torch gives ops with no weight to quantize, such as layer norm, a placeholder.
    weightless = _name(weight) == "PlaceholderObserver"
    return QConfig("static", _activations(activation), Weights() if weightless else _weights(weight))


def _name(instance: object) -> str:
    kind = type(instance)
    return kind.__name__ if kind.__module__.startswith("torch.ao.") else f"{kind.__module__}.{kind.__name__}"


def _refuse(observer: object, why: str) -> ConfigError:
    return ConfigError(
        f"torch.ao's {_name(observer)} cannot be translated exactly: {why}. Use min-max or moving-average "
        "observers, as get_default_qat_qconfig() does, or a qat.QConfig."
    )


def _observer(factory: Any) -> Any:
    instance = factory()
    if _name(instance) in _FAKE_QUANTS:
        return instance.activation_post_process
    if not hasattr(instance, "dtype") or hasattr(instance, "activation_post_process"):
        raise _refuse(instance, "it is not one of the standard fake-quantize modules")
    return instance


def _statistics(observer: Any) -> dict[str, Any]:
    if _name(observer) not in _OBSERVERS:
        raise _refuse(observer, "there is no such observer here")
    if observer.quant_max - observer.quant_min >= 2**16:
        raise _refuse(observer, f"{observer.dtype} is wider than 16 bits")
    return {"observer": _OBSERVERS[_name(observer)], "momentum": getattr(observer, "averaging_constant", 1.0)}


def _activations(observer: Any) -> Activations:
    if _name(observer) == "FixedQParamsObserver":
        scale, zero = float(observer.scale), int(observer.zero_point)
        low, high = observer.quant_min - zero, observer.quant_max - zero
        return Activations(fixed_range=(low * scale, high * scale), limits=(0, high - low))
    statistics = {**_statistics(observer), "calibration": "min_max", "equalize": False}
    if observer.qscheme in _PER_CHANNEL:
        raise _refuse(observer, "CPU kernels need per-tensor activations")
    low, high = observer.quant_min, observer.quant_max
    if observer.qscheme in _SYMMETRIC:
        zero = int(_zero_point(observer))
        return Activations(**statistics, symmetric=True, limits=(low - zero, high - zero))
    return Activations(**statistics, limits=(0, high - low))


def _zero_point(observer: Any) -> torch.Tensor:
    observer(torch.tensor([-1.0, 1.0]))
    return observer.calculate_qparams()[1]


def _dynamic(observer: Any) -> Activations:
    if observer.dtype != torch.quint8 or (observer.quant_min, observer.quant_max) != (0, 255):
        raise _refuse(observer, "dynamic activations must be uint8 over 0 to 255")
    return Activations(equalize=False)


def _weights(observer: Any) -> Weights:
    statistics = _statistics(observer)
    if observer.qscheme not in _SYMMETRIC or observer.quant_min >= 0:
        raise _refuse(observer, f"weights must be signed and symmetric, not {observer.qscheme}")
    per_channel, limits = observer.qscheme in _PER_CHANNEL, (observer.quant_min, observer.quant_max)
    return Weights(**statistics, per_channel=per_channel, limits=limits, correct_bias=False, tune_rounding=False)
