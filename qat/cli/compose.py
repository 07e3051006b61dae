"""Composes the config with Hydra, and hands each job to its command."""

import functools
import os
import sys
from contextlib import nullcontext
from importlib import resources
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from qat.cli import stored
from qat.cli.main import builtin_choices, reporting_errors
from qat.cli.overrides import for_hydra, key_of
from qat.errors import ConfigError, nearest


def _register(folder: Any, group: str = "recipe", package: str | None = "_global_") -> None:
    for file in folder.iterdir() if folder.is_dir() else ():
        if file.name.endswith(".yaml"):
            ConfigStore.instance().store(file.name, yaml.safe_load(file.read_bytes()), group, package)


def _on_top_of(base: dict[str, Any], overrides: list[str], groups: set[str]) -> list[str]:
    """Makes a stored config the primary one. A group that is chosen anew replaces that section."""
    repeated = [o for o in overrides if key_of(o) in groups and o in base.get("choices", ())]
    fresh = [o for o in overrides if o not in repeated and key_of(o) != "recipe"]
    sections = {key: value for key, value in base.items() if key not in groups.intersection(map(key_of, fresh))}
    ConfigStore.instance().store("stored", {"defaults": ["_self_", "base"], **stored.escaped(sections)})
    return [f"+{o.lstrip('+')}" if key_of(o) in groups else o for o in fresh]


def _job(command: str, import_paths: list[str], choices: list[str], config: DictConfig) -> None:
    from qat.cli.commands import run_command

    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} has no value. Add {error.full_key}=... to the command.") from None
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        values["run_dir"] = HydraConfig.get().runtime.output_dir
    values.setdefault("choices", choices)
    run_command(command, values, import_paths)


def run_with_hydra(command: str, overrides: list[str], config_dirs: list[str], sweeps: bool, show: bool) -> None:
    groups, import_paths = set(builtin_choices()), [str(Path.cwd())]
    flags: list[str] = []
    try:
        _register(resources.files("qat.recipes"))
        for config_dir in config_dirs:
            if not (folder := Path(config_dir).resolve()).is_dir():
                raise ConfigError(f"--config-dir {config_dir} is not a folder.")
            _register(folder / "recipes")
            groups |= (own := {entry.name for entry in folder.iterdir() if any(entry.glob("*.yaml"))})
            for group in own - {"recipes"} if flags else ():  # Hydra takes only one folder.
                _register(folder / group, group, None)
            flags, import_paths = flags or ["--config-dir", str(folder)], [*import_paths, str(folder)]
        choices = [override for override in overrides if key_of(override) in groups]
        base = stored.starting_point(command, overrides, sweeps)
        if base is not None:
            overrides = _on_top_of(base, overrides, groups)
            import_paths = list(dict.fromkeys([*import_paths, *stored.remembered_paths(base)]))
        flags += ["--multirun"] * sweeps + ["--cfg", "job"] * show
        argv = ["qat", *flags, *(for_hydra(override, groups, sweeps) for override in overrides)]
        job = functools.partial(_job, command, import_paths, choices)

        def task(config: DictConfig) -> None:
            with nullcontext() if sweeps else reporting_errors():  # A sweep goes on to its next job.
                job(config)

        # Hydra then raises its errors, and does not print them with advice about its own variables.
        with mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
            hydra.main("pkg://qat.conf", "config" if base is None else "stored", version_base="1.3")(task)()
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        raise ConfigError(f"There is no {group}={option}. {nearest(option, error.options or ())}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(" ".join(str(error).split("See https://")[0].split())) from None
