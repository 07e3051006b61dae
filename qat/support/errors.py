"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class QatError(Exception):
    """The base class of every error whose message names its cause and a remedy.

    Args:
        message: The cause and the remedy.

    Example:
        >>> import qat
        >>> try:
        ...     qat.QConfig.static(weight_bits=9)
        ... except qat.QatError as error:
        ...     print(error)
        weight_bits=9 is not allowed. Use a whole number from 2 to 8.
    """

    def __init__(self, message: str = "") -> None:
        # A DataLoader rebuilds a worker's error from the text of its whole traceback, and keeps nothing else.
        if message.startswith(f"Caught {type(self).__name__} in "):
            message = message.rpartition(f"{type(self).__name__}: ")[2].strip()
        super().__init__(message)


class ConfigError(QatError, ValueError):
    """A setting is impossible, or matches nothing."""


class DataError(QatError, ValueError):
    """A data set cannot be read as configured."""


class UnknownSiteError(QatError, RuntimeError):
    """The model ran an op that no example reached."""


class CheckpointError(QatError, RuntimeError):
    """A checkpoint is damaged, too new, or from another model."""


class ExportError(QatError, RuntimeError):
    """The model cannot be exported, or the file failed its check."""


class RankError(QatError, RuntimeError):
    """Another rank failed in work that all ranks do together."""


class ReportNote(UserWarning):
    """One of the notes in an export's report."""


def printable(text: str) -> str:
    """Escapes the control characters in a user's text, so that it is safe to show in a terminal or a table."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known names, to end an error message with."""
    names = sorted({candidate for candidate in known if candidate})
    close = difflib.get_close_matches(name, names, n=3, cutoff=0.5)
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    more = ", ..." if len(names) > 12 else ""
    return f"Known names: {', '.join(names[:12]) or 'none'}{more}."


def require_one_of(key: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise ConfigError(f"{key}={value!r} is not allowed. {nearest(str(value), choices)}")


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose full text can run to pages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
