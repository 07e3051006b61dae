"""Turns the exporters' pages of errors into one short message, with the op, the module and the user's line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO

from torch import fx

from qat.engine.intercept.places import place_of
from qat.exporting.capture.guards import PLACE, Guards
from qat.support.errors import ExportError, QatError, first_line
from qat.support.quiet import quietly
from qat.support.tracing_speed import cuda_looked_for_once, garbage_collector_paused

_BRANCHING = (
    "it branches on a tensor's values, or takes a size from them",
    "Use torch.where or torch.cond there, or export the submodule that runs before or after it",
)
_TRANSFORMED = ("it runs under torch.func's transforms", "Export the module inside them, or use torch.autograd.grad")
#: By a word in the error's type or text: the cause and the remedy.
_KNOWN = {
    "DataDependent": _BRANCHING,
    "data-dependent": _BRANCHING,
    "No ONNX function": (
        "ONNX has no such op",
        "Write it with other ops, or export to .pt2, which holds all of torch's",
    ),
    "numpy": ("it leaves torch for numpy", "Use torch's ops there, or do that work outside the exported module"),
    "functorch": _TRANSFORMED,
}
OTHER_REMEDY = "Write it with other ops, try the other format, or export the submodule that runs before or after it"


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *(_chain(error.__cause__) if error.__cause__ else ())]


def place_of_node(node: fx.Node) -> str | None:
    return node.meta.get("custom", {}).get(PLACE)


def _where(error: BaseException) -> str:
    """While the model runs, the stack has its place. Later, the node that was being translated has."""
    if (place := place_of(error)).module is not None:
        return str(place)
    frames = [frame for each in _chain(error) for frame, _ in traceback.walk_tb(each.__traceback__)]
    nodes = (value for frame in reversed(frames) for value in frame.f_locals.values() if isinstance(value, fx.Node))
    return next(filter(None, map(place_of_node, nodes)), "")


def cannot_export(cause: str, place: str | None, remedy: str) -> ExportError:
    return ExportError(f"The model cannot be exported: {cause}{f': {place}' * bool(place)}. {remedy}.")


@contextmanager
def exporting(guards: Guards | None = None) -> Iterator[None]:
    """Silences torch's exporters, and raises an ExportError for whatever they raise. `guards` watch the capture."""
    try:
        with quietly(), redirect_stderr(StringIO()), garbage_collector_paused(), cuda_looked_for_once():
            yield
    except QatError:
        raise
    except Exception as error:
        gist = first_line(_chain(error)[-1])
        cause, remedy = next((known for word, known in _KNOWN.items() if word in gist), (gist[:300], OTHER_REMEDY))
        if not (place := _where(error)) and guards and guards.transformed:
            (cause, remedy), place = _TRANSFORMED, str(guards.transformed)  # torch notices only after the pass.
        raise cannot_export(cause, place, remedy) from error
