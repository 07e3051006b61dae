"""Keeps what comes from the environment, such as `${oc.env:TOKEN}`, out of everything that a run stores."""

import copy
import re
import uuid
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

Keys = list[Any]
_FROM_ENVIRONMENT = re.compile(r"(?<!\\)(\\\\)*\$\{\s*(oc\.)?env\s*:")
_INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")


def escaped(value: Any) -> Any:
    """A resolved config, safe to hand to Hydra again: `${...}` in it is text."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", value) if isinstance(value, str) else value


def _texts(value: Any, keys: Keys) -> Iterator[tuple[Keys, str]]:
    if isinstance(value, str):
        yield keys, value
    elif isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _texts(item, [*keys, key])


def interpolations_in(stored: Any) -> list[str]:
    return [text for _, text in _texts(stored, []) if _INTERPOLATION.search(text)]


def _put(config: Any, keys: Keys, value: Any) -> None:
    """Sets a nested value, unless its key is no longer in the config."""
    for key in keys[:-1]:
        config = config[key] if isinstance(config, list) else config.get(key) or {}
    if isinstance(config, list) or keys[-1] in config:
        config[keys[-1]] = value


def references_in(config: DictConfig) -> list[tuple[Keys, str]]:
    """The values that depend on the environment, directly or through other keys, each as the text to store."""
    raw: Any = OmegaConf.to_container(config, resolve=False)
    # Replace each reference with a unique mark, to see which other keys it reaches through interpolation.
    marked, marks = copy.deepcopy(raw), {}
    for keys, text in _texts(raw, []):
        if _FROM_ENVIRONMENT.search(text):
            mark = f"mark{uuid.uuid4().hex}"
            marks[mark] = text
            _put(marked, keys, mark)
    if not marks:
        return []
    resolved = escaped(OmegaConf.to_container(OmegaConf.create(marked), resolve=True))
    any_mark = re.compile("|".join(marks))
    holding = ((keys, text) for keys, text in _texts(resolved, []) if any_mark.search(text))
    return [(keys, any_mark.sub(lambda match: marks[match[0]], text)) for keys, text in holding]


def with_references(values: dict[str, Any], references: list[tuple[Keys, str]]) -> dict[str, Any]:
    """The config in OmegaConf's syntax, with references in place of what they stand for."""
    storable = escaped(values)
    for keys, text in references:
        _put(storable, keys, text)
    return storable
