"""One run of a command: its composed config, and what of that the user gave."""

from dataclasses import dataclass
from typing import Any

from qat.support.errors import ConfigError


@dataclass
class Job:
    """One run of a command, with its config and overrides. It is plain data, so that it can be sent to the ranks."""

    command: str
    #: The config, with every interpolation resolved.
    values: dict[str, Any]
    #: (the keys that lead to a value, its `${...}` text) for each value that came from the environment.
    references: list[tuple[list[Any], str]]
    #: The overrides as they were typed, by their dotted keys. A config group's key is its name.
    given: dict[str, str]
    import_paths: list[str]
    #: The keys that a sweep gives several values.
    swept: list[str]
    #: Whether the config carries on from a stored one.
    from_stored: bool = False
    #: Why the stored data section is left out, if it is.
    data_missing: str | None = None
    #: Its number, if it is a job of a sweep.
    number: int | None = None

    def given_under(self, *prefixes: str) -> list[str]:
        return [key for key in self.given if is_under(key, *prefixes)]

    def refuse(self, prefixes: tuple[str, ...], reason: str, but: tuple[str, ...] = ()) -> None:
        """Refuses an override of any of those keys or sections, since it would have no effect."""
        for key in self.given_under(*prefixes):
            if not is_under(key, *but):
                raise ConfigError(f"{key} has no effect here: {reason}")


def is_under(key: str, *prefixes: str) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)
