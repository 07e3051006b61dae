"""Builds what a config section names by `_target_`, after checking its arguments against the signature."""

import inspect
import logging
import typing
from collections.abc import Callable, Collection
from typing import Any

import hydra.utils
import pydantic
from hydra.errors import InstantiationException

from qat.cli.config.references import escaped
from qat.support.errors import ConfigError, QatError, first_line, nearest


def locate(name: str, section: dict[str, Any]) -> Any:
    if "_target_" not in section:
        raise ConfigError(f"{name} names nothing to build. Add {name}._target_=package.module.Class.")
    logging.getLogger("hydra.utils").disabled = True  # It logs the error that it raises.
    try:
        return hydra.utils.get_object(section["_target_"])
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"{name}._target_={section['_target_']} cannot be imported ({first_line(error.__cause__ or error)}). "
            "Modules are looked for in the current folder, in --config-dir and on PYTHONPATH."
        ) from None


def _fits(value: Any, annotation: Any) -> bool:
    """Judges plain values against plain annotations, and gives anything else the benefit of the doubt."""
    if not isinstance(value, bool | int | float | str):
        return True
    try:
        adapter = pydantic.TypeAdapter(annotation, config={"arbitrary_types_allowed": True})
        adapter.validate_python(value, strict=isinstance(value, str))
    except pydantic.ValidationError:
        return False
    except (pydantic.PydanticUserError, TypeError, NameError):
        pass
    return True


def check_arguments(name: str, target: Callable[..., Any], arguments: dict[str, Any]) -> None:
    parameters = inspect.signature(target).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for key, value in arguments.items():
        if key in parameters:
            annotation = parameters[key].annotation
            if (
                not isinstance(annotation, str)
                and annotation is not inspect.Parameter.empty
                and not _fits(value, annotation)
            ):
                expected = annotation.__name__ if typing.get_origin(annotation) is None else annotation
                raise ConfigError(f"{name}.{key}={value!r} is not allowed. It must be {expected}.")
        elif not takes_any and not key.startswith("_"):
            raise ConfigError(f"{name}.{key} is not a setting of {target.__name__}. {nearest(key, parameters)}")


def parameters_of(name: str, section: dict[str, Any]) -> Collection[str]:
    return inspect.signature(locate(name, section)).parameters


def build(name: str, section: dict[str, Any], offered: dict[str, Any] | None = None, **given: Any) -> Any:
    """Builds a section's `_target_`. It also gets those of `offered` that it names and the section leaves out."""
    target = locate(name, section)
    check_arguments(name, target, section)
    parameters = inspect.signature(target).parameters
    given |= {key: value for key, value in (offered or {}).items() if key in parameters and key not in section}
    try:
        # Objects are passed after Hydra is done, which would copy them.
        return hydra.utils.instantiate(escaped(section), _convert_="all", _partial_=True)(**given)
    except QatError:
        raise
    except (InstantiationException, TypeError, ValueError) as error:
        raise ConfigError(f"{name} cannot be built ({first_line(error)}). Check the settings under {name}.") from None
