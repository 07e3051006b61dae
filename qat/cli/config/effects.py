"""Refuses the settings that a command would ignore. Those that depend on the model are refused where it is built."""

import inspect
from collections.abc import Iterator

from qat.cli.config.job import Job, is_under
from qat.cli.config.schema import Config, QConfigs, Rule
from qat.config.qconfig import QConfig
from qat.exporting.formats import format_of
from qat.support.errors import ConfigError

_ON_A_CHECKPOINT = ("recipe", "model", "data", "task", "qconfig", "seed", "run_dir", "checkpoint", "trust_checkpoint")
_CHECKING = (*_ON_A_CHECKPOINT, "export", "schedule.calibration_steps")
#: The keys and sections that each command reads.
TAKEN = {
    "quantize": (
        *("model", "init_from", "qconfig", "export", "output", "samples", "steps", "learning_rate", "batch_size"),
        *("calibration_samples", "preprocess", "text_column", "max_length", "encoding", "budget"),
        *("trainer.devices", "trainer.accelerator"),
    ),
    "train": (
        *("recipe", "model", "data", "task", "optimizer", "trainer", "qconfig", "schedule", "logger", "export"),
        *("distill", "seed", "init_from", "checkpoint_every_n_steps", "compile", "run_dir", "resume"),
    ),
    "convert": (*_CHECKING, "output"),
    "evaluate": (*_CHECKING, "file"),
    "analyze": (*_CHECKING, "output", "budget"),
    "plan": _ON_A_CHECKPOINT,
}
#: The commands that train nothing accept these overrides, because they already behave that way.
_TRUE_WITHOUT_TRAINING = ("logger=csv", "logger.wandb=disabled", "trainer=cpu", "trainer.accelerator=cpu")
_DYNAMIC_SETTINGS = {"scheme", *inspect.signature(QConfig.dynamic).parameters}


def require_effect(job: Job, config: Config) -> None:
    for key, typed in job.given.items():
        harmless = job.command != "train" and typed in _TRUE_WITHOUT_TRAINING
        if not (harmless or is_under(key, *TAKEN[job.command])):
            users = [f"qat {command}" for command, keys in TAKEN.items() if is_under(key, *keys)]
            where = f"It is for {', '.join(users)}." if users else "The command writes it itself."
            hint = " To train on, use init_from=FILE or resume=true." if key == "checkpoint" else ""
            raise ConfigError(f"{key} has no effect on qat {job.command}. {where}{hint}")
    if job.command == "train":
        _require_effect_in_training(job, config)
    else:
        _require_effect_without_training(job, config)
    if job.command == "quantize":
        job.refuse(("export.max_samples", "export.mode"), "the held-out samples score the file. Leave it out.")
        job.refuse(("qconfig.only",), "it is for a LightningModule. Use qconfig.modules.NAME=float.")
        require_rules_take_effect(config.qconfig)


def _require_effect_in_training(job: Job, config: Config) -> None:
    picks_best = ("export.monitor", "export.mode", "export.enabled")
    exports = tuple(key for key in job.given_under("export") if job.given[key] != "export=none")
    if not config.qconfig.quantizes:
        reason = "this run is in float, and exports nothing. Leave it out."
        job.refuse(("schedule", "distill", *exports), reason, but=picks_best)
        job.refuse(
            ("qconfig.runtime", "qconfig.target", *(["export.enabled"] if config.export.enabled else [])), reason
        )
    elif not config.export.enabled:
        job.refuse(exports, "the export is switched off. Leave it out.", but=picks_best)
    if config.logger.wandb == "disabled":
        keys = ("logger.project", "logger.entity", "logger.name", "logger.tags")
        job.refuse(keys, "it is for W&B, which is switched off. Leave it out.")
    if not job.from_stored:  # In a stored config, float_share has already been turned into quantize_at.
        require_rules_take_effect(config.qconfig)
        starts_otherwise = config.schedule.quantize_at is not None or any(e.fake_quant for e in config.schedule.events)
        if starts_otherwise or config.init_from or config.trainer.get("max_steps", -1) != -1:
            reason = "quantize_at, an event, init_from or max_steps decides the start. Set schedule.quantize_at."
            job.refuse(("schedule.float_share",), reason)


def _require_effect_without_training(job: Job, config: Config) -> None:
    if config.checkpoint is None:
        job.refuse(("trust_checkpoint",), "there is no checkpoint. Leave it out.")
    if "checkpoint" in job.given and (job.command != "analyze" or config.output):
        job.refuse(("run_dir",), "checkpoint= names the file. Give one of the two.")
    if job.from_stored:
        job.refuse(("task", "seed", "model.pretrained"), "the checkpoint is trained already. Leave it out.")
    if not config.export.enabled:
        job.refuse(("export.enabled",), f"qat {job.command} always exports. Leave it out.")
    if job.given.get("export") == "export=none":
        job.refuse(("export",), f"qat {job.command} always exports. Leave it out.")
    if (
        job.command in ("convert", "quantize")
        and config.output
        and not config.output.lower().endswith(f".{config.file_format}")
    ):
        job.refuse(("export.format",), "the suffix of output= picks the format. Leave it out.")
    if config.file is not None:
        reason = "file= is scored as it is, with no limits. Leave it out."
        job.refuse(
            ("export",),
            reason,
            but=("export.runtimes", "export.max_samples", "export.tolerance", "export.step_tolerance"),
        )
        if format_of(config.file).fixes_sizes:
            job.refuse(("export.step_tolerance",), "only an export checks such a file step by step. Leave it out.")
        if len(config.export.runtimes or ()) > 1:
            job.refuse(("export.runtimes",), "file= is scored in one runtime. Name one.")


def _used_by(scheme: str) -> set[str]:
    if scheme in ("float", "float16"):
        return {"scheme"}
    if scheme == "weight_only":
        return _DYNAMIC_SETTINGS - {"equalize"}
    return _DYNAMIC_SETTINGS if scheme == "dynamic" else set(Rule.model_fields)


def rules_in(section: QConfigs) -> Iterator[tuple[str, Rule]]:
    """The rules below the top level, by their keys."""
    for kind in ("types", "patterns", "modules"):
        yield from ((f"qconfig.{kind}.{name}", rule) for name, rule in getattr(section, kind).items())
    yield from ((f"qconfig.calls.{index}.qconfig", call.qconfig) for index, call in enumerate(section.calls))


def require_rules_take_effect(section: QConfigs) -> None:
    """A top-level setting counts if any rule that inherits it has a use for it."""
    inherited_scheme = "auto" if section.scheme == "float" else section.scheme
    used_at_top = _used_by(section.scheme)
    for key, rule in rules_in(section):
        scheme = rule.scheme if "scheme" in rule.model_fields_set else inherited_scheme
        _require_used(key, rule.model_fields_set, _used_by(scheme), scheme)
        used_at_top = used_at_top | (_used_by(scheme) - rule.model_fields_set)
    _require_used("qconfig", section.model_fields_set & set(Rule.model_fields), used_at_top, section.scheme)


def _require_used(key: str, settings: set[str], used: set[str], scheme: str) -> None:
    if unused := settings - used:
        name = min(unused)
        raise ConfigError(f"{key}.{name} has no effect here: the scheme {scheme} has no such setting. Leave it out.")
