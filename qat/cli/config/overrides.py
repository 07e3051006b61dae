"""Reads `KEY=VALUE` arguments as users type them, once, with Hydra's own parser."""

import difflib
import functools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from qat.cli.config.choices import COMMANDS
from qat.cli.config.schema import NAME_GUARD, Rule
from qat.config.qconfig import PARTS
from qat.support.errors import ConfigError

#: Keys whose values are paths. We expand `~` in them, because the shell may leave it after `KEY=`.
_PATHS = ("run_dir", "checkpoint", "output", "file", "init_from", "samples")
#: Their values are text, even where Hydra would see a number, a list or a sweep.
_TEXTS = (
    *_PATHS,
    *("data.root", "data.train", "data.val", "data.tokenizer", "data.label_pattern", "data.val_pattern", "data.images"),
    *("model.name", "logger.name", "logger.project", "export.monitor"),
)
_MODULE_RULES = "qconfig.modules."
_parser = functools.cache(OverridesParser.create)


@dataclass(frozen=True)
class Override:
    """One argument of the command."""

    #: As the user typed it, and its key without Hydra's `+` or `~`.
    typed: str
    key: str
    #: As Hydra reads it. None for a sweep.
    value: Any
    #: The same in Hydra's grammar.
    for_hydra: str
    is_sweep: bool = False

    def keys(self) -> Iterator[str]:
        """The settings that it gives: its key, or those in its dict."""
        yield from flattened({self.key: self.value})


def flattened(section: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """A nested config's values by their dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in section.items():
        is_section = isinstance(value, dict) and value
        leaves.update(flattened(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value})
    return leaves


def last_value(overrides: list[Override], key: str) -> Any:
    return next((override.value for override in reversed(overrides) if override.key == key), None)


def as_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _is_in_grammar(value: str) -> bool:
    try:
        _parser().parse_override(f"key={value}")
    except HydraException:
        return False
    return True


def _in_grammar(key: str, value: str) -> str:
    """Quotes a text that Hydra's lexer would stop at, such as one with an umlaut or a bracket."""
    if value == "null" or (value.startswith(("'", '"')) and _is_in_grammar(value)):
        return value
    if key in _PATHS and value.startswith("~"):
        return as_text(str(Path(value).expanduser()))
    if key not in _TEXTS and _is_in_grammar(value):
        return value
    if key not in _TEXTS and value.startswith(("[", "{")):
        raise ConfigError(f"{key}={value} cannot be read. Close its brackets, and put each text in it in quotes.")
    return as_text(value)


def _module_rule(path: str, value: str) -> str:
    """Rewrites an override under `qconfig.modules` as a Hydra dict, since a module's name has dots of its own.

    `sigmoid` and `tanh` are common names of modules, so here they are not read as parts of a recurrent layer.
    """
    names = path.split(".")
    fields = Rule.model_fields.keys() - {"sigmoid", "tanh"}
    while len(names) > 1 and names[-1] in fields:
        value, fields = f"{{{names.pop()}:{value}}}", fields & set(PARTS)
    # Hydra's dict keys cannot be quoted, so other letters than ASCII's travel percent-encoded.
    return f"{{{NAME_GUARD}{quote('.'.join(names))}:{value}}}"


def parse(typed: str, groups: Collection[str], sweeps: bool) -> Override:
    """Parses one argument. Unknown keys pass, so that the typed config can refuse them with the nearest name."""
    marked_key, equals, value = typed.partition("=")
    key = marked_key.lstrip("+~")
    if typed.startswith("~"):
        return Override(typed, key, None, typed)
    if not equals:
        commands = difflib.get_close_matches(typed, COMMANDS, n=1)
        hint = f"Did you mean the command {commands[0]!r}?" if commands else f"Write KEY=VALUE, as in recipe={typed}."
        raise ConfigError(f"{typed!r} is not an override. {hint}")
    may_be_several = sweeps and not (_is_in_grammar(value) and re.search(r"""[\[{('"]""", value))
    values = [_in_grammar(key, each) for each in (value.split(",") if may_be_several else [value])]
    parsed = _parser().parse_override(f"key={','.join(values)}")
    if parsed.is_sweep_override() and not sweeps:
        raise ConfigError(f"{typed} has several values. Add --multirun to sweep over them, or put the text in quotes.")

    hydra_key = marked_key if key in groups or key.startswith("hydra") or "@" in key else f"++{key}"
    if key.startswith(_MODULE_RULES):
        hydra_key, values = "++qconfig.modules", [_module_rule(key.removeprefix(_MODULE_RULES), v) for v in values]
    read = None if parsed.is_sweep_override() else parsed.value()
    return Override(typed, key, read, f"{hydra_key}={','.join(values)}", parsed.is_sweep_override())


def as_typed(for_hydra: str) -> str:
    """An override of one job of a sweep, as the user would type it."""
    key, _, value = for_hydra.lstrip("+").partition("=")
    if f"{key}." == _MODULE_RULES:
        *path, value = unquote(value).replace(NAME_GUARD, "", 1).replace("{", "").rstrip("}").split(":")
        key = ".".join((key, *path))
    return f"{key}={value.strip("'")}"
