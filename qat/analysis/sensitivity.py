"""How much each step alone, quantized in a float model, disturbs the model's outputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from qat.analysis.fused_ops import Step
from qat.engine.ops.op import Arguments
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.planning.plan import Layer, Site
from qat.engine.simulation.forward import Run
from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.dynamic_shapes import fresh, resized, runs, sizes
from qat.support.examples import Example, batch_size
from qat.tuning.noise import Noise

#: Each layer costs a forward pass, so a large model gets fewer samples.
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_FLOPS = 4, 64, 4e12


class _Alone(Run):
    def __init__(self, step: Step, simulation: Simulation, observing: bool) -> None:
        super().__init__(simulation, observing=False)
        self.head, self.quantizers = step.head, set(step.quantizers)
        self.corrections = {}  # They also make up for the steps before, which are exact here.

    def _fuses_clamp(self, quantizer: int) -> bool:
        return quantizer in self.quantizers

    def quantize(self, quantizer: int, x: Tensor, overwrite: bool = False) -> Tensor:
        return super().quantize(quantizer, x, overwrite) if quantizer in self.quantizers else x

    def _layer(self, site: Site, layer: Layer, function: Callable[..., Any], arguments: Arguments) -> Tensor:
        return super()._layer(site, layer, function, arguments) if site is self.head else arguments.call(function)

    def _recurrent(self, site: Site | None, call: RecurrentCall) -> Any:
        return super()._recurrent(site if site is self.head else None, call)


def _affordable(model: nn.Module, examples: Sequence[Example], passes: int) -> list[Example]:
    """The first samples, as many as that many passes can take within the bounds."""
    first = examples[0]
    with FlopCounterMode(display=False) as counter:
        fresh(first)(model)
    per_sample = passes * max(counter.get_total_flops(), 1) / batch_size(first)
    samples = min(max(int(_MOST_FLOPS / per_sample), _FEWEST_SAMPLES), _MOST_SAMPLES)
    if samples >= batch_size(first):
        return list(examples[: samples // batch_size(first)])
    leading = [dimension for dimension, size in sizes(first).items() if dimension[1] == 0 and size == batch_size(first)]
    return [smaller if runs(model, smaller := resized(first, leading, samples)) else first]


def sensitivities(simulation: Simulation, steps: Sequence[Step], examples: Sequence[Example]) -> dict[int, float]:
    """The outputs' relative error, by the id of each step that has weights. It costs a forward pass for each."""
    noises = {step.head.id: Noise() for step in steps if step.layers}
    with simulation.switched(fake_quant=False):
        examples = _affordable(simulation.root, examples, max(len(noises), 1))
    for example in examples:
        with simulation.switched(fake_quant=False):
            expected = fresh(example)(simulation.root)
        for step in (step for step in steps if step.layers):
            with simulation.running_as(functools.partial(_Alone, step)):
                noises[step.head.id].add(fresh(example)(simulation.root), expected)
    return {id: noise.relative for id, noise in noises.items()}
