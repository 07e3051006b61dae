"""Dotted module names, as `named_modules()` gives them. The root is the empty name."""

from collections.abc import Collection, Iterator

from qat.support.errors import ConfigError, nearest


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def lineage(name: str) -> Iterator[str]:
    """The name, then each enclosing module's, up to the root."""
    while name:
        yield name
        name = parent(name)
    yield ""


def covers(scope: str, name: str) -> bool:
    """Whether `name` is the module `scope` or lies inside it."""
    return scope in ("", name) or name.startswith(scope + ".")


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def require_module(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ConfigError(f"{what} {name!r} matches no module. {nearest(name, known)}")
