"""Plans the inside of a recurrent layer: a site for each matrix, and a quantizer for each observed point."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from qat.config.qconfig import QConfig, Weights
from qat.engine.planning.plan import Input, Layer, Quantizer, Site, Sweep
from qat.engine.tracing.graph import TracedRecurrence
from qat.numerics.cells import GATES, points_of

#: Past this, sigmoid and tanh round to their limits in 8 bits, so a wider range only costs precision.
SATURATED = 8.0
_MATRICES = ("ih", "hh", "hr")


def plan_recurrence(
    site: Site,
    traced: TracedRecurrence,
    qconfig: QConfig,
    spec: Weights,
    add: Callable[[Quantizer], int],
    ids: Iterator[int],
) -> list[Site]:
    """The layer's site and those of its matrices. `site.inputs` is how a static layer's input arrives."""
    static, arriving = qconfig.scheme == "static", site.inputs
    sweeps: list[Sweep] = []
    matrices: list[Site] = []
    for index, weights in enumerate(traced.sweeps):
        layer, backward = divmod(index, traced.directions)
        stem = f"{site.name} l{layer} reverse" if backward else f"{site.name} l{layer}"
        if static and layer and traced.directions == 1:
            arriving = (Input(0, dict(sweeps[-1].points)["hidden_state"], own=False),)
        elif static and layer and not backward:
            joined = Quantizer(f"{stem} input", site.module, replace(qconfig.activations, fixed_range=None))
            arriving = (Input(0, add(joined), own=True),)
        points: dict[str, int] = {}
        for point in points_of(traced.kind, len(weights) > 2, qconfig.split_gates) if static else ():
            part = point.partition(".")[0]
            if (grid := qconfig.part(part)) is not None:
                grid = replace(grid, fixed_range=None) if point == "hidden_state.unprojected" else grid
                quantizer = Quantizer(f"{stem} {point}", site.module, grid)
                if part == "linear_output" and not grid.wide:
                    low, high = (0.0, None) if traced.kind == "rnn_relu" else (-SATURATED, SATURATED)
                    quantizer = replace(quantizer, useful=(low, high))
                points[point] = add(quantizer)
        inner = (points.get("hidden_state"), points.get("hidden_state.unprojected"))
        inputs = [arriving, *(() if q is None else (Input(0, q, own=False),) for q in inner)]
        for name, weight, entries in zip(_MATRICES, weights, inputs, strict=False):
            blocks = len(GATES[traced.kind]) if qconfig.split_gates and name != "hr" else 1
            matrix = Layer(weight.name, weight.shape, qconfig.scheme, spec, blocks=blocks)
            matrices.append(
                replace(site, id=next(ids), name=f"{stem} {name}", op="linear", inputs=entries, layer=matrix)
            )
        own = tuple(matrix.id for matrix in matrices[-len(weights) :])
        sweeps.append(Sweep(own, tuple(points.items()), qconfig.split_gates))
    return [replace(site, inputs=(), sweeps=tuple(sweeps)), *matrices]
