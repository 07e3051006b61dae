"""Configs that an earlier run left in its folder or its checkpoint, and whether they may name code to run."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
import yaml
from omegaconf import OmegaConf

from qat.cli.config.job import Job, is_under
from qat.cli.config.overrides import Override, last_value
from qat.cli.config.references import escaped, interpolations_in, with_references
from qat.support.errors import CheckpointError, ConfigError, first_line

CONFIG_FILE = "config.yaml"
CHECKPOINT_KEY = "qat_run"
#: In version 1, which has no such key, `${...}` is text. Since then it is a reference to the environment.
FORMAT_VERSION = 2
#: The sections whose `_target_` a command on a checkpoint builds. The others are only for training.
_BUILT = ("model", "data", "task", "optimizer")
#: All that such a command reads. The seed is among it since a data module may draw its split from that.
_OPENED = (*_BUILT, "qconfig", "export", "seed", "choices")
#: What belongs to one command, and not to the run.
_PER_COMMAND = ("run_dir", "resume", "checkpoint", "output", "file", "trust_checkpoint", "format_version")
_OWN_CODE = re.compile(
    r"qat\.tasks\.(models\.(SmallResNet|RecurrentClassifier|torchvision_model|timm_model|huggingface_classifier)"
    r"|detection\.(Detection|torchvision_detector)|coco\.Coco"
    r"|language_model\.(LanguageModeling|huggingface_language_model)|plain_text\.PlainText"
    r"|small_images\.(Digits|FashionMNIST)|image_folder\.ImageFolder|text\.TextFiles|audio\.AudioFolder"
    r"|classification\.Classification)"
    r"|torch\.optim\.[A-Z]\w+"
)


def storable(job: Job) -> dict[str, Any]:
    """The job's config as `config.yaml`, the checkpoints and W&B get it."""
    values = {key: value for key, value in job.values.items() if key != "format_version"}
    references = [(keys, text) for keys, text in job.references if keys != ["run_dir"]]
    return {"format_version": FORMAT_VERSION, **with_references(values, references)}


def settings_of(stored: Any, source: Path) -> dict[str, Any]:
    """The run's own settings out of a stored config of any version, in OmegaConf's syntax."""
    if not isinstance(stored, dict) or "model" not in stored:
        raise ConfigError(f"{source} holds no config of a run. Restore it, or start a new run with init_from=FILE.")
    version = stored.get("format_version", 1)
    if version not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"{source} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-qat."
        )
    settings = {key: value for key, value in stored.items() if key not in _PER_COMMAND}
    return escaped(settings) if version == 1 else settings


def read_config(path: Path) -> dict[str, Any]:
    try:
        stored = yaml.safe_load(path.read_bytes())
        if isinstance(stored, dict) and "format_version" in stored:
            stored = OmegaConf.to_container(OmegaConf.load(path))
    except (yaml.YAMLError, UnicodeError) as error:
        raise ConfigError(f"{path} is not readable YAML ({first_line(error)}). Mend it.") from None
    return settings_of(stored, path)


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "_target_" in value:
        yield str(value["_target_"])
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _targets(item)


def _foreign(section: Any) -> list[str]:
    """What needs trust in a section: `_target_`s that are not ours, and `${...}` references.

    A reference counts because a file could use it to read a secret and send that to a model hub.
    """
    code = [target for target in _targets(section) if not _OWN_CODE.fullmatch(target)]
    return [*code, *interpolations_in(section)]


def has_own_code_only(config: dict[str, Any]) -> bool:
    return all(_OWN_CODE.fullmatch(target) for name in _BUILT for target in _targets(config.get(name)))


def _receipt(section: Any) -> Path:
    """The file whose existence shows that this user has trained with this section."""
    digest = hashlib.sha256(json.dumps(section, sort_keys=True, default=str).encode()).hexdigest()
    return platformdirs.user_state_path("lightning-qat") / "trained" / digest


def remember(config: dict[str, Any], import_paths: list[str]) -> None:
    """Notes that this user ran this code with these arguments, so that their own checkpoints open at once."""
    for receipt in (_receipt(config[name]) for name in _OPENED if _foreign(config.get(name))):
        with contextlib.suppress(OSError):  # Without a receipt, opening only asks for trust_checkpoint=true.
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.write_text(os.pathsep.join(import_paths))


def remembered_paths(config: dict[str, Any]) -> list[str]:
    """Where that code was imported from. The checkpoint itself has no say in this."""
    receipts = (_receipt(config[name]) for name in _BUILT if _foreign(config.get(name)))
    return [path for receipt in receipts if receipt.exists() for path in receipt.read_text().split(os.pathsep) if path]


def require_trust(config: dict[str, Any], overrides: list[Override]) -> None:
    """`config` is what is left of a checkpoint's config once the command has replaced whole sections."""
    if last_value(overrides, "trust_checkpoint") is True:
        return
    sections = [config.get(name) for name in _OPENED]
    if asked := [each for section in sections for each in _foreign(section) if not _receipt(section).exists()]:
        raise CheckpointError(
            f"{config['checkpoint']} asks to run {', '.join(asked)}, and it was not trained with that on this "
            "machine. If you trust the file, add trust_checkpoint=true."
        )


def checkpoint_of(run_dir: Path) -> Path:
    best = run_dir / "checkpoints" / "best.ckpt"
    return best if best.exists() else best.with_name("last.ckpt")


def _from_checkpoint(path: Path, overrides: list[Override]) -> dict[str, Any] | None:
    from qat.engine.checkpoints import read_checkpoint

    run = read_checkpoint(path).get(CHECKPOINT_KEY)
    if run is None:
        if not any(is_under(override.key, "model", "recipe") for override in overrides):
            raise CheckpointError(
                f"{path} was not written by `qat train`, so it does not say which model it holds. "
                "Add model= and data=, or use qat.restore and qat.export in Python."
            )
        return None
    settings = settings_of(run["config"], path)
    return {**{name: settings[name] for name in _OPENED if name in settings}, "checkpoint": escaped(str(path))}


def _path(overrides: list[Override], key: str) -> Path | None:
    if (text := last_value(overrides, key)) is None:
        return None
    return Path(OmegaConf.create({key: text})[key]).expanduser()


def starting_point(command: str, overrides: list[Override], sweeps: bool) -> dict[str, Any] | None:
    """The stored config that this command carries on from, or None if it composes a new one."""
    if command == "quantize":
        return None
    if command != "train":
        if sweeps and any(o.key in ("checkpoint", "run_dir") and o.is_sweep for o in overrides):
            raise ConfigError(f"qat {command} cannot sweep over checkpoints. Run it once for each.")
        run_dir, checkpoint = _path(overrides, "run_dir"), _path(overrides, "checkpoint")
        if checkpoint is not None or run_dir is not None:
            return _from_checkpoint(checkpoint or checkpoint_of(run_dir or Path()), overrides)
        if command not in ("plan", "analyze"):
            raise ConfigError(f"qat {command} needs a model. Add checkpoint=FILE, or run_dir=FOLDER for its best one.")
        return None
    if not last_value(overrides, "resume"):
        return None
    if not any(override.key == "run_dir" for override in overrides):
        raise ConfigError("resume needs to know which run. Add run_dir=FOLDER.")
    if sweeps or (run_dir := _path(overrides, "run_dir")) is None or not (run_dir / CONFIG_FILE).exists():
        return None
    return read_config(run_dir / CONFIG_FILE)
