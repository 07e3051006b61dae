"""Makes the recipes, ours and the user's, options of Hydra's `recipe` group."""

from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

GROUP = "recipe"


def _read(file: Any) -> DictConfig:
    with file.open(encoding="utf-8") as text:
        recipe = OmegaConf.load(text)
    if not isinstance(recipe, DictConfig) or not recipe:
        raise ValueError("it holds no settings, such as `trainer: {max_epochs: 20}`")
    return recipe


def register(config_dirs: list[Path]) -> dict[str, str]:
    """Returns, by name, what is wrong with each recipe that cannot be read. That matters only if it is chosen."""
    store, broken = ConfigStore.instance(), {}
    store.repo.pop(GROUP, None)
    for folder in (resources.files("qat.recipes"), *(each / "recipes" for each in config_dirs)):
        for file in folder.iterdir() if folder.is_dir() else ():
            if not file.name.endswith(".yaml"):
                continue
            try:
                store.store(file.name, _read(file), GROUP, "_global_")
            except (yaml.YAMLError, OmegaConfBaseException, ValueError, OSError) as error:
                store.repo[GROUP].pop(file.name, None)
                broken[file.name.removesuffix(".yaml")] = f"{file} is no recipe: {' '.join(str(error).split())}."
    return broken
