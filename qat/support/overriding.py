"""Temporarily replaces methods of a single object."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(instance: Any, **methods: Any) -> Iterator[None]:
    """Sets the methods on the instance alone, and puts back what was there when the block ends."""
    attributes = vars(instance)
    before = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            attributes.pop(name, None)
        attributes.update(before)
