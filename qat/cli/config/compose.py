"""Composes the config with Hydra, and hands each job to its command."""

import dataclasses
import functools
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import InterpolationResolutionError, MissingMandatoryValue, OmegaConfBaseException

from qat.cli.config import recipes, stored, sweeps
from qat.cli.config.choices import builtin_choices
from qat.cli.config.job import Job
from qat.cli.config.overrides import Override, as_text, parse
from qat.cli.config.references import references_in
from qat.support.errors import ConfigError, first_line, nearest

_DEFAULT_RECIPE = "recipe=digits"


class Request(NamedTuple):
    """The command line, as argparse has split it."""

    command: str
    overrides: list[str]
    config_dirs: list[str]
    is_sweep: bool
    #: Whether to print the config instead of running it.
    show: bool


def _group_of(choice: str) -> str:
    return choice.partition("=")[0].lstrip("+")


def _changes_nothing(choice: Override, base: dict[str, Any]) -> bool:
    """Whether the stored config came from this choice, as it has when a command is repeated with `resume=auto`."""
    chosen = {_group_of(each): each.lstrip("+") for each in (_DEFAULT_RECIPE, *base.get("choices", ()))}
    if chosen.get(choice.key) == choice.typed.lstrip("+"):
        return True
    # The defaults of the same data module must not replace the preprocessing that the model was trained with.
    if choice.key != "data" or choice.value not in builtin_choices()["data"]:
        return False
    defaults = yaml.safe_load((resources.files("qat.conf") / "data" / f"{choice.value}.yaml").read_bytes())
    return "_target_" in defaults and defaults["_target_"] == (base.get("data") or {}).get("_target_")


def _on_top_of(base: dict[str, Any], overrides: list[Override], groups: set[str]) -> list[str]:
    """Makes a stored config the primary one, and returns Hydra's arguments. A group chosen anew replaces a section."""
    choices = [each for each in overrides if each.key in groups and not isinstance(each.value, dict)]
    new_choices = [choice for choice in choices if not _changes_nothing(choice, base)]
    replaced = {choice.key for choice in new_choices}
    if recipes.GROUP in replaced:
        raise ConfigError("recipe has no effect here: the settings are those that the run stored. Leave it out.")
    sections = {key: value for key, value in base.items() if key not in replaced}
    if "checkpoint" in base:
        stored.require_trust(sections, overrides)
    kept = [choice for choice in base.get("choices", ()) if _group_of(choice) not in replaced]
    sections["choices"] = [*kept, *(choice.typed for choice in new_choices)]
    ConfigStore.instance().store("stored", {"defaults": ["_self_", "base"], **sections})
    values = [each.for_hydra for each in overrides if each not in choices]
    return [*(f"+{choice.for_hydra.lstrip('+')}" for choice in new_choices), *values]


def _resolved(config: DictConfig) -> Any:
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} has no value. Add {error.full_key}=... to the command.") from None


def _run_job(run: Callable[[Job], Any], template: Job, choices: list[str], is_sweep: bool, config: DictConfig) -> Any:
    data_missing = None
    if template.from_stored and template.command in ("convert", "plan") and config.get("data"):
        try:
            _resolved(config.data)
        except InterpolationResolutionError as error:
            data_missing = first_line(error)
            with open_dict(config):
                config.data = None
    values = _resolved(config)
    if is_sweep and template.command == "train":
        values["run_dir"] = HydraConfig.get().runtime.output_dir
    values.setdefault("choices", choices)
    references = references_in(config)
    number = HydraConfig.get().job.num if is_sweep else None
    return run(
        dataclasses.replace(template, number=number, values=values, references=references, data_missing=data_missing)
    )


def _folders(config_dirs: list[str]) -> list[Path]:
    folders = [Path(each).expanduser().resolve() for each in config_dirs]
    for typed, folder in zip(config_dirs, folders, strict=True):
        if not folder.is_dir():
            raise ConfigError(f"--config-dir {typed} is not a folder.")
    return folders


def _compose_and_run(request: Request, folders: list[Path], run: Callable[[Job], Any]) -> None:
    command, arguments, _, is_sweep, show = request
    own_groups = (entry.name for folder in folders for entry in folder.iterdir() if any(entry.glob("*.yaml")))
    groups = {*builtin_choices(), *own_groups}
    overrides = [parse(argument, groups, is_sweep) for argument in arguments]
    sweeps.require_effect(overrides, is_sweep)
    import_paths = [str(Path.cwd()), *map(str, folders)]
    base = stored.starting_point(command, overrides, is_sweep)
    if base is None:
        name, for_hydra = "config", [override.for_hydra for override in overrides]
    else:
        name, for_hydra = "stored", _on_top_of(base, overrides, groups)
        import_paths = list(dict.fromkeys([*import_paths, *stored.remembered_paths(base)]))
    if folders:
        for_hydra.append(f"hydra.searchpath=[{','.join(as_text(f'file://{folder}') for folder in folders)}]")

    given = {key: override.typed for override in overrides for key in override.keys() if not key.startswith("hydra")}  # noqa: SIM118
    swept = [override.key for override in overrides if override.is_sweep]
    template = Job(command, {}, [], given, import_paths, swept, from_stored=base is not None)
    choices = [override.typed for override in overrides if override.key in groups]
    task = functools.partial(_run_job, run, template, choices, is_sweep)
    # Not `hydra.main`: it reads sys.argv with a parser of its own, which Python 3.14 refuses.
    with hydra.initialize_config_module("qat.conf", job_name="qat", version_base="1.3"):
        if show and is_sweep:
            raise ConfigError("--cfg prints one config. Leave out --multirun, and give one value for each key.")
        if show:
            print(OmegaConf.to_yaml(hydra.compose(name, for_hydra)), end="")
        elif is_sweep:
            sweeps.run(GlobalHydra.instance().hydra, name, for_hydra, task)
        else:
            config = hydra.compose(name, for_hydra, return_hydra_config=True)
            HydraConfig.instance().set_config(config)  # For `${hydra:...}` in a recipe.
            config = config.copy()
            with open_dict(config):
                del config["hydra"]
    if not (show or is_sweep):
        task(config)


def run_with_hydra(request: Request, run: Callable[[Job], Any]) -> None:
    """Calls `run` once, or once for each job of a sweep."""
    folders = _folders(request.config_dirs)
    broken_recipes = recipes.register(folders)
    try:
        _compose_and_run(request, folders, run)
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if group == recipes.GROUP and option in broken_recipes:
            raise ConfigError(broken_recipes[option]) from None
        raise ConfigError(f"There is no {group}={option}. {nearest(option, error.options or ())}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise ConfigError(" ".join(str(error).split("See https://")[0].split())) from None
