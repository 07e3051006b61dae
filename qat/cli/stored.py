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

from qat.cli.overrides import key_of, value_of
from qat.errors import CheckpointError, ConfigError

CONFIG_FILE = "config.yaml"
CHECKPOINT_KEY = "qat_run"
#: The sections whose `_target_` a command on a checkpoint builds. The others are only for training.
_BUILT = ("model", "data", "task", "optimizer")
#: What belongs to one command, and not to the run.
_PER_COMMAND = ("run_dir", "resume", "checkpoint", "output", "file", "trust_checkpoint")
_OWN_CODE = re.compile(
    r"qat\.tasks\.(models\.(SmallResNet|RecurrentClassifier|torchvision_model|timm_model|huggingface_classifier)"
    r"|small_images\.(Digits|FashionMNIST)|image_folder\.ImageFolder|text\.TextFiles|audio\.AudioFolder"
    r"|classification\.Classification)"
    r"|torch\.optim\.[A-Z]\w+"
)


def escaped(value: Any) -> Any:
    """A resolved config, safe to hand to Hydra again: `${...}` in it is text."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", value) if isinstance(value, str) else value


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "_target_" in value:
        yield str(value["_target_"])
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _targets(item)


def _foreign(section: Any) -> list[str]:
    return [target for target in _targets(section) if not _OWN_CODE.fullmatch(target)]


def _receipt(section: Any) -> Path:
    digest = hashlib.sha256(json.dumps(section, sort_keys=True, default=str).encode()).hexdigest()
    return platformdirs.user_state_path("lightning-qat") / "trained" / digest


def remember(config: dict[str, Any], import_paths: list[str]) -> None:
    """Notes that this user ran this code with these arguments, so that their own checkpoints open at once."""
    for receipt in (_receipt(config[name]) for name in _BUILT if _foreign(config.get(name))):
        with contextlib.suppress(OSError):  # Without a receipt, opening only asks for trust_checkpoint=true.
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.write_text(os.pathsep.join(import_paths))


def remembered_paths(config: dict[str, Any]) -> list[str]:
    """Where that code was imported from. The checkpoint itself has no say in this."""
    receipts = (_receipt(config[name]) for name in _BUILT if _foreign(config.get(name)))
    return [path for receipt in receipts if receipt.exists() for path in receipt.read_text().split(os.pathsep) if path]


def _require_trust(config: dict[str, Any], overrides: list[str], path: Path) -> None:
    if value_of(overrides, "trust_checkpoint") in ("true", "True"):
        return
    replaced = set(map(key_of, overrides))
    sections = [config.get(name) for name in _BUILT if name not in replaced]
    if targets := [t for section in sections for t in _foreign(section) if not _receipt(section).exists()]:
        raise CheckpointError(
            f"{path} asks to run {', '.join(targets)}, and it was not trained with that code on this machine. "
            "If you trust the file, add trust_checkpoint=true."
        )


def checkpoint_of(run_dir: Path) -> Path:
    best = run_dir / "checkpoints" / "best.ckpt"
    return best if best.exists() else best.with_name("last.ckpt")


def _from_checkpoint(path: Path, overrides: list[str]) -> dict[str, Any] | None:
    from qat.engine.checkpoints import read_checkpoint

    run = read_checkpoint(path).get(CHECKPOINT_KEY)
    if run is None:
        if not any(key_of(override).split(".")[0] in ("model", "recipe") for override in overrides):
            raise CheckpointError(
                f"{path} was not written by `qat train`, so it does not say which model it holds. "
                "Add model= and data=, or use qat.restore and qat.export in Python."
            )
        return None
    _require_trust(run["config"], overrides, path)
    kept = {name: run["config"][name] for name in (*_BUILT, "qconfig", "export", "choices") if name in run["config"]}
    return {**kept, "checkpoint": str(path)}


def starting_point(command: str, overrides: list[str], sweeps: bool) -> dict[str, Any] | None:
    """The stored config that this command carries on from, or None if it composes a new one."""
    run_dir, checkpoint = value_of(overrides, "run_dir"), value_of(overrides, "checkpoint")
    if command != "train":
        if checkpoint is not None or run_dir is not None:
            return _from_checkpoint(Path(checkpoint) if checkpoint else checkpoint_of(Path(run_dir or "")), overrides)
        if command not in ("plan", "analyze"):
            raise ConfigError(f"qat {command} needs a model. Add checkpoint=FILE, or run_dir=FOLDER for its best one.")
        return None
    resume = (value_of(overrides, "resume") or "false").lower()
    if resume != "false" and run_dir is None:
        raise ConfigError("resume needs to know which run. Add run_dir=FOLDER.")
    if resume == "false" or sweeps or not (file := Path(run_dir or "", CONFIG_FILE)).exists():
        return None
    config = yaml.safe_load(file.read_bytes())
    return {key: value for key, value in config.items() if key not in _PER_COMMAND}
