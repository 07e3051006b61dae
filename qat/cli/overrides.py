"""Rewrites `KEY=VALUE` arguments, as users type them, into Hydra's override grammar."""

import difflib
import re
from collections.abc import Collection

from qat.cli.main import COMMANDS
from qat.cli.schema import NAME_GUARD, Rule
from qat.config.qconfig import PARTS
from qat.errors import ConfigError

#: Hydra's grammar would stumble over a space, a bracket or `=` in these.
_PATHS = ("run_dir", "checkpoint", "output", "file", "init_from", "data.root", "data.train", "data.val")
_PATTERNS = ("data.label_pattern", "data.val_pattern")
_MODULE_RULES = "qconfig.modules."


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def value_of(overrides: list[str], key: str) -> str | None:
    """The last value given for the key, without its quotes."""
    values = [override.partition("=")[2] for override in overrides if key_of(override) == key]
    return re.sub(r"""^(['"])(.*)\1$""", r"\2", values[-1]) if values else None


def _quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def _module_rule(path: str, value: str) -> str:
    """A module's name has dots of its own. `sigmoid` and `tanh` are common names, so here they count as modules."""
    names = path.split(".")
    fields = Rule.model_fields.keys() - {"sigmoid", "tanh"}
    while len(names) > 1 and names[-1] in fields:
        value, fields = f"{{{names.pop()}:{value}}}", fields & set(PARTS)
    return f"{{{NAME_GUARD}{'.'.join(names)}:{value}}}"


def for_hydra(override: str, groups: Collection[str], sweeps: bool) -> str:
    """A value may add its key: the typed config then judges it, and can suggest the nearest name."""
    key, value = key_of(override), override.partition("=")[2]
    if "=" not in override and not override.startswith("~"):
        commands = difflib.get_close_matches(override, COMMANDS, n=1)
        hint = (
            f"Did you mean the command {commands[0]!r}?" if commands else f"Write KEY=VALUE, as in recipe={override}."
        )
        raise ConfigError(f"{override!r} is not an override. {hint}")
    if key in groups or key.startswith("hydra") or override.startswith("~") or "@" in key:
        return override
    values = value.split(",") if sweeps and not re.search(r"""[\[{('"]""", value) else [value]
    if key in (*_PATHS, *_PATTERNS) and value != "null" and not value.startswith(("'", '"')):
        values = [_quoted(each) for each in values]
    if key.startswith(_MODULE_RULES):
        key, values = _MODULE_RULES[:-1], [_module_rule(key.removeprefix(_MODULE_RULES), each) for each in values]
    return f"++{key}={','.join(values)}"
