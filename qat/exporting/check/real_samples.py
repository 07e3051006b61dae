"""The real inputs that the check has at hand, and how far the simulation is from the float model on them."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from qat.engine.simulation.original import looks_untrained
from qat.engine.tracing.op_facts import MASK_LEVEL
from qat.exporting.capture import dynamic_shapes
from qat.exporting.interface import detections
from qat.exporting.interface.boundary import as_in_file, like_a_file
from qat.exporting.interface.signature import flat
from qat.exporting.interface.view import View
from qat.exporting.open_file import OpenFile
from qat.support.examples import Example, batch_size
from qat.support.pytree import map_tensors, tensors_in

_JUDGED_SAMPLES = 8
#: With fewer values than this, an output's mean says little, and its error is relative to the values themselves.
_ENOUGH_FOR_MEAN = 16
_BY_CHANCE = 0.3


def _is_constant(x: Tensor) -> bool:
    return not x.numel() or bool((x == x.flatten()[0]).all())


def _is_drawn(x: Tensor) -> bool:
    """Whether the values could come from `torch.randn` or `torch.rand`, by the Kolmogorov-Smirnov test."""
    values = x.flatten()[:: max(x.numel() // 4096, 1)].double().sort().values
    expected = torch.linspace(0, 1, len(values))
    shares = (torch.special.ndtr(values), values.clamp(0, 1))
    return any(float((each - expected).abs().max()) < 2.5 / math.sqrt(len(values)) for each in shares)


def is_made_up(example: Example) -> bool:
    """Whether an example only stands for its shapes. Token ids cannot be told from real ones, so they count as such."""
    floats = [x for x in tensors_in(as_in_file(example)) if x.is_floating_point()]
    return not floats or any(map(_is_drawn, floats)) or all(map(_is_constant, floats))


def fewer(file: OpenFile, example: Example, count: int) -> Example:
    """The example with at most this many samples, if the file says where its batch is."""
    shapes = file.runtime.shapes
    inside, batch = file.as_exported(example), next((n for shape in shapes.values() for n in shape[:1]), None)
    if not isinstance(batch, str) or batch_size(inside) <= count:
        return inside
    leading = [at for at, size in dynamic_shapes.sizes(inside).items() if at[1] == 0 and size == batch_size(inside)]
    smaller = dynamic_shapes.resized(inside, leading, count)
    # In a model of graphs or of ragged bags, rows are no samples, and an integer tensor indexes them.
    indices = [x for x in tensors_in(inside)[1:] if not x.is_floating_point()]
    if not file.takes(smaller) or any(x.shape[:1] != (batch_size(inside),) for x in indices):
        return inside
    with file.simulation.switched(fake_quant=False):
        return smaller if dynamic_shapes.runs(like_a_file(file.network), smaller) else inside


def kept(file: OpenFile) -> list[Example]:
    """The calls that calibration or training has kept, without those on constant inputs."""
    network, calls = file.network, [call.placed_like(file.network) for call in file.simulation.samples.calls]
    if network is not file.simulation.root:
        calls = list(filter(None, map(network.call_like, calls))) if isinstance(network, View) else []
    return [call for call in calls if not all(map(_is_constant, tensors_in(as_in_file(call))))]


def _error(got: list[Tensor], expected: list[Tensor], centred: bool) -> float:
    """Of one output over all calls: the L2 error over the spread, or the share of indices that differ."""
    ours, theirs = (torch.cat([x.flatten() for x in each]) for each in (got, expected))
    if not theirs.is_floating_point():
        return float((ours != theirs).float().mean())
    ordinary = theirs.isfinite() & ((theirs > MASK_LEVEL) | ((ours - theirs).abs() > 1e-6 * theirs.abs()))
    ours, theirs = ours[ordinary].double(), theirs[ordinary].double()
    spread = theirs - theirs.mean() if centred and len(theirs) >= _ENOUGH_FOR_MEAN else theirs
    return float(((ours - theirs).norm() / (spread.norm() + 1e-3 * theirs.norm() + 1e-30)).nan_to_num(math.inf))


def _is_by_chance(file: OpenFile, call: Example, found: Any) -> bool:
    """Whether a detector finds other boxes once each pixel changes by a shade, as an untrained one does."""
    generator = torch.Generator().manual_seed(0)

    def shaded(x: Tensor) -> Tensor:
        return x + (torch.rand(x.shape, generator=generator) - 0.5) / 64 if x.is_floating_point() and x.dim() > 2 else x

    first, second = (
        each["scores"] for each in detections.comparable(found, file.unquantized(map_tensors(shaded, call)))
    )
    return bool((first - second).norm() > _BY_CHANCE * first.norm())


def distance_from_float(file: OpenFile, calls: list[Example], against_original: bool) -> dict[str, Any] | None:
    """The `error` of the `output` that is furthest from float, and the number of `samples`."""
    calls, simulation = [fewer(file, call, _JUDGED_SAMPLES) for call in calls], file.simulation
    simulated, judged = list(map(file.simulated, calls)), getattr(file.network, "judged_output", None)
    with simulation.original.swapped_into(simulation.root) if against_original else nullcontext():
        plain = list(map(file.unquantized, calls))
        if detections.are_detections(plain[0]) and _is_by_chance(file, calls[0], plain[0]):
            return None
    pairs: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for both in zip(simulated, plain, strict=True):
        got, expected = (flat(each, "output") for each in detections.comparable(*both))
        for name, x in expected.items():
            if name in got and got[name].shape == x.shape and x.numel() and judged in (None, name):
                pairs.setdefault(name, []).append((got[name], x))
    # Indices beside float outputs, as from a top-k, reorder at the slightest change.
    pairs = {name: each for name, each in pairs.items() if each[0][1].is_floating_point()} or pairs
    # An untrained model's outputs are mostly its last bias.
    centred = not looks_untrained(file.network)
    errors = {name: _error([a for a, _ in each], [b for _, b in each], centred) for name, each in pairs.items()}
    if not errors:
        return None
    worst = max(errors, key=errors.__getitem__)
    return {"error": errors[worst], "output": worst, "samples": sum(map(batch_size, calls))}
