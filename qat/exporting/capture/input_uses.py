"""What the captured graph does with each float input before a quantizer or a layer reads it."""

from collections.abc import Iterator

from torch import fx

from qat.exporting.capture.markers import read_marker

#: With these, a model can take a NaN for a missing value.
_NAN_AWARE = ("nan", "isfinite", "where", "masked_fill", "masked_select", "index", "fmax", "fmin", "aten.ne.")
_CASTS = ("aten.to.", "aten._to_copy.", "aten.type_as.")


def _ahead(placeholder: fx.Node, stop: tuple[str, ...]) -> Iterator[fx.Node]:
    """The nodes that the input's values reach, up to and including markers and the ops in `stop`."""
    found = list(placeholder.users)
    seen = set(found)
    for node in found:
        if "sym_" in str(node.target):
            continue
        yield node
        if read_marker(node) is None and not _is(node, stop):
            found += [user for user in node.users if user not in seen]
            seen.update(node.users)


def _is(node: fx.Node, words: tuple[str, ...]) -> bool:
    return any(word in str(node.target) for word in words)


def hides_nan(placeholder: fx.Node) -> bool:
    """Whether a NaN would get rounded, with nothing in the model that could have taken it out."""
    ahead = list(_ahead(placeholder, ()))
    return any(map(read_marker, ahead)) and not any(_is(node, _NAN_AWARE) for node in ahead)


def is_cast_late(placeholder: fx.Node) -> bool:
    """Whether the model computes with the input before it casts it."""
    casts = (node for node in _ahead(placeholder, _CASTS) if _is(node, _CASTS))
    return any(cast.args[0] is not placeholder and "dtype" in str(cast.target) + str(cast.kwargs) for cast in casts)
