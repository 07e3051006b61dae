"""Imports the libraries that only some recipes need, and words their failures."""

import importlib
import pickle
from typing import Any

from qat.support.errors import ConfigError, first_line


def optional_library(name: str, extra: str = "") -> Any:
    """Imports a library, or says how to install it.

    Args:
        name: The module to import.
        extra: The extra of this package that installs it, if its name differs.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        extra = extra or name
        raise ConfigError(
            f"This needs the `{extra}` extra. Run pip install {name}, or QAT_EXTRAS={extra} ./launch.sh."
        ) from error


def loading_failed(name: str, error: Exception) -> ConfigError:
    """The error to raise when a library cannot find or read a pretrained model.

    Args:
        name: The model's name or folder.
        error: What the library raised.
    """
    return ConfigError(
        f"The pretrained model {name!r} could not be loaded ({first_line(error)}). Check the name and the network, "
        "or set model.pretrained=false and load weights with init_from=FILE."
    )


def torchvision_state(name: str, weights: Any) -> dict[str, Any]:
    """The state dict of one of torchvision's models.

    Args:
        name: The model's name.
        weights: Its weights, as `torchvision.models.get_model` takes them.
    """
    import torchvision

    try:
        return torchvision.models.get_model(name, weights=weights).state_dict()
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise loading_failed(name, error) from error
