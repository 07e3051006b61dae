"""The typed config. A wrong key or value fails here, before torch is even imported."""

from typing import Annotated, Any, Literal, get_args
from urllib.parse import unquote

import pydantic
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from qat.config.limits import Limits
from qat.config.qconfig import ActivationObserver, Activations, Calibration, QConfig, WeightObserver, Weights
from qat.config.runtimes import RUNTIMES
from qat.support.errors import ConfigError, nearest

#: Keeps a rule for `layer1.0` from replacing the one for `layer1`, and `0.10` from being read as a number.
NAME_GUARD = "/"

Bits = Annotated[int, Field(ge=2, le=8)]
Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]
Scheme = Literal["auto", "static", "dynamic", "weight_only", "float16", "float"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Grid(Section):
    """The settings of activations."""

    activation_bits: Annotated[int, Field(ge=2, le=16)] = Activations.bits
    observer: ActivationObserver | None = None
    momentum: Annotated[float, Field(gt=0, le=1)] = Activations.momentum
    symmetric: bool = Activations.symmetric
    fixed_range: tuple[float, float] | None = None
    calibration: Calibration | None = None
    equalize: bool = Activations.equalize


#: A part of a recurrent layer takes what it leaves out from its layer. None leaves it in float.
Part = Annotated[Grid | None, BeforeValidator(lambda part: None if part == "float" else part)]


class Rule(Grid):
    """The qconfig of some layers. Settings that it leaves out come from the top of the qconfig section."""

    scheme: Scheme = "auto"
    weight_bits: Bits = Weights.bits
    per_channel: bool = Weights.per_channel
    group_size: PositiveInt | None = None
    weight_observer: WeightObserver | None = None
    correct_bias: bool = Weights.correct_bias
    tune_rounding: bool = Weights.tune_rounding
    split_gates: bool = QConfig.split_gates
    linear_output: Part = Grid()
    sigmoid: Part = Grid()
    tanh: Part = Grid()
    cell_state: Part = Grid()
    hidden_state: Part = Grid()


def _as_settings(rule: Any) -> Any:
    """`float`, null or a scheme's name is short for a rule with that scheme."""
    return {"scheme": rule or "float"} if rule is None or isinstance(rule, str) else rule


def _as_rules(rules: Any) -> Any:
    if not isinstance(rules, dict):
        return rules
    merged: dict[str, Any] = {}
    for key, rule in rules.items():
        name = unquote(key.removeprefix(NAME_GUARD)) if str(key).startswith(NAME_GUARD) else str(key)
        settings = _as_settings(rule)
        merged[name] = {**merged.get(name, {}), **settings} if isinstance(settings, dict) else settings
    return merged


Rules = Annotated[dict[str, Rule], BeforeValidator(_as_rules)]


class CallRule(Section):
    module: str
    type: str
    index: NonNegativeInt
    qconfig: Annotated[Rule, BeforeValidator(_as_settings)]


class QConfigs(Rule):
    """The `qconfig` section: the global rule, and the rules for types, patterns, modules and single calls."""

    runtime: Literal["onnxruntime", "openvino", "inductor", "litert", "executorch"] = "onnxruntime"
    #: Left out, it follows the runtime.
    target: Literal["x86", "vnni", "arm"] | None = None
    types: Rules = {}
    patterns: Rules = {}
    modules: Rules = {}
    calls: list[CallRule] = []
    #: The submodules to quantize, if not the whole model.
    only: Names = []

    @property
    def quantizes(self) -> bool:
        rules = [self, *self.types.values(), *self.patterns.values(), *self.modules.values()]
        rules += [call.qconfig for call in self.calls]
        return any(rule.scheme != "float" for rule in rules if rule is self or rule.model_fields_set)


class Event(Section):
    epoch: NonNegativeFloat | None = None
    step: NonNegativeInt | None = None
    observe: bool | None = None
    fake_quant: bool | None = None
    freeze_bn: bool | None = None
    scope: str = ""


class Schedule(Section):
    quantize_at: NonNegativeFloat | None = None
    freeze_bn_at: NonNegativeFloat | None = None
    freeze_observers_at: NonNegativeFloat | None = None
    #: For recipes: where quantization starts if `quantize_at` is left out, as a share of the epochs.
    float_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    calibration_steps: NonNegativeInt = 16
    events: list[Event] = []
    reestimate_bn: bool | None = None
    freeze_oscillations: bool = False


class Logger(Section):
    wandb: Literal["offline", "online", "disabled"] = "offline"
    project: str = "qat"
    entity: str | None = None
    name: str | None = None
    tags: list[str] = []


class Export(Section):
    enabled: bool = True
    #: Left out, it follows `qconfig.runtime`.
    format: Literal["onnx", "pt2", "tflite", "pte"] | None = None
    #: Whether to export with a KV cache. Left out, only `qat quantize` does, for a model that generates.
    generate: bool | None = None
    runtimes: Names | None = None
    step_tolerance: NonNegativeFloat = Limits.step_tolerance
    tolerance: NonNegativeFloat | None = None
    metric_tolerance: NonNegativeFloat | None = Limits.metric_tolerance
    max_drop: NonNegativeFloat | None = Limits.max_drop
    max_error: NonNegativeFloat | None = Limits.max_error
    #: The file runs on at most this many validation samples. Left out, that is 10,000, and all in `qat evaluate`.
    max_samples: PositiveInt | None = None
    #: The metric that picks the best checkpoint, and that the limits apply to.
    monitor: str | None = None
    mode: Literal["max", "min"] | None = None


class Config(Section):
    """The whole config of a command. docs/configuration.md explains each key."""

    model: dict[str, Any]
    data: dict[str, Any] | None = None
    #: A run of a LightningModule that has no use for these two stores neither.
    task: dict[str, Any] = {}
    optimizer: dict[str, Any] = {}
    trainer: dict[str, Any] = {}
    qconfig: QConfigs = QConfigs()
    schedule: Schedule = Schedule()
    logger: Logger = Logger()
    export: Export = Export()
    #: The share of the loss that comes from the float model. `true` is a half, and 1 needs no labels.
    distill: bool | Annotated[float, Field(ge=0, le=1)] = False
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    init_from: str | None = None
    checkpoint_every_n_steps: PositiveInt = 500
    compile: bool = False
    run_dir: str | None = None
    resume: bool | Literal["auto"] = False
    checkpoint: str | None = None
    output: str | None = None
    #: How much of the monitored metric `qat analyze` may lose.
    budget: NonNegativeFloat | None = None
    file: str | None = None
    trust_checkpoint: bool = False

    #: For `qat quantize`. They are the arguments of `qat.quantize`, with `preprocess` as a function's dotted name.
    samples: str | None = None
    steps: NonNegativeInt = 0
    learning_rate: PositiveFloat | None = None
    batch_size: PositiveInt | None = None
    calibration_samples: PositiveInt | None = None
    preprocess: str | None = None
    text_column: NonNegativeInt | str | None = None
    max_length: PositiveInt | None = None
    encoding: str | None = None
    #: These two are written by the command: the version of a stored config, and the config groups that were chosen.
    format_version: int | None = None
    choices: list[str] = []

    @property
    def file_format(self) -> str:
        return self.export.format or RUNTIMES[self.qconfig.runtime].suffix[1:]


def _section_at(location: tuple[Any, ...]) -> Any:
    """The section class that holds the last key of the location."""
    section: Any = Config
    for key in location[:-1]:
        if key in section.model_fields:
            annotation = section.model_fields[key].annotation
            section = [kind for kind in get_args(annotation) or (annotation,) if kind is not type(None)][-1]
    return section


def _explain(problem: Any) -> str:
    location = problem["loc"]
    key = ".".join(str(part) for part in location if not str(part).startswith(("literal[", "bool")))
    if problem["type"] == "extra_forbidden":
        known = [*_section_at(location).model_fields, *(["recipe"] if len(location) == 1 else [])]
        return f"{key} is not a setting. {nearest(str(location[-1]), known)}"
    if problem["type"] == "missing":
        return f"{key} has no value. Add {key}=..."
    return f"{key}={problem['input']!r} is not allowed. {problem['msg']}."


def validated(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except pydantic.ValidationError as error:
        raise ConfigError(" ".join(dict.fromkeys(map(_explain, error.errors())))) from None
