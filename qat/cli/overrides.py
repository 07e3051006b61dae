"""Rewrites `KEY=VALUE` arguments, as users type them, into Hydra's override grammar."""

import difflib
import re
from collections.abc import Collection

from qat.cli.main import COMMANDS
from qat.errors import ConfigError

#: Hydra's grammar would stumble over a space, a bracket or `=` in these.
_PATHS = ("run_dir", "checkpoint", "output", "file", "init_from", "data.root", "data.train", "data.val")
_NAMED_RULES = re.compile(r"qconfig\.(modules)\.(.+?)(?:\.(\w+))?$")
#: Keeps a rule for `layer1.0` from replacing the one for `layer1`, and `0.10` from being read as a number.
NAME_GUARD = "/"
#: The settings of one rule. `schema.Rule` has the same names, and is too slow to import here.
RULE_FIELDS = (
    *("scheme", "weight_bits", "per_channel", "weight_observer"),
    *("activation_bits", "observer", "momentum", "symmetric", "fixed_range"),
)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def value_of(overrides: list[str], key: str) -> str | None:
    """The last value given for the key, without its quotes."""
    values = [override.partition("=")[2] for override in overrides if key_of(override) == key]
    return re.sub(r"""^(['"])(.*)\1$""", r"\2", values[-1]) if values else None


def _quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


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
    if key in _PATHS and value != "null" and not value.startswith(("'", '"')):
        values = [_quoted(each) for each in values]
    if rule := _NAMED_RULES.match(key):
        section, name, field = rule.groups()
        name, field = (name, field) if field in RULE_FIELDS else (".".join(filter(None, (name, field))), None)
        settings = [f"{{{field}:{each}}}" if field else each for each in values]
        key, values = f"qconfig.{section}", [f"{{{NAME_GUARD}{name}:{each}}}" for each in settings]
    return f"++{key}={','.join(values)}"
