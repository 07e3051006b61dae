"""How much each op alone, quantized in a float model, disturbs the model's outputs."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from qat.analysis.fused_ops import FusedOp
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site
from qat.engine.simulation.handler import LayerOutput, Memory, Quantize, Wrapper
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.dynamic_shapes import fresh, resized, runs, sizes
from qat.support.examples import Example, batch_size
from qat.tuning.noise import Noise

#: Each layer costs a forward pass, so a large model gets fewer samples.
_FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_FLOPS = 4, 64, 4e12


class _Alone(Wrapper):
    """Quantizes one op, and leaves all others in float."""

    def __init__(self, op: FusedOp, simulation: Simulation) -> None:
        # Roundings and bias corrections also offset the errors of earlier ops, which run in float here.
        super().__init__(Quantizing(simulation, fitted=False))
        self.head, self.quantizers = op.head, set(op.quantizers)

    def fuses_relu(self, quantizer: int) -> bool:
        return quantizer in self.quantizers

    def activation(self, quantizer: int, x: Tensor, memory: Memory = "shared") -> Tensor:
        return self.inner.activation(quantizer, x, memory) if quantizer in self.quantizers else x

    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        return self.inner.layer(site, call, may_fold) if site is self.head else LayerOutput(call.run_in_float())

    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        return self.inner.recurrent(site if site is self.head else None, call, quantize)


def _affordable(model: nn.Module, examples: Sequence[Example], passes: int) -> list[Example]:
    """The first samples of the examples: as many as `passes` forward passes can take within the FLOP budget."""
    first = examples[0]
    with FlopCounterMode(display=False) as counter:
        fresh(first)(model)
    per_sample = passes * max(counter.get_total_flops(), 1) / batch_size(first)
    samples = min(max(int(_MOST_FLOPS / per_sample), _FEWEST_SAMPLES), _MOST_SAMPLES)
    if samples >= batch_size(first):
        return list(examples[: samples // batch_size(first)])
    leading = [dimension for dimension, size in sizes(first).items() if dimension[1] == 0 and size == batch_size(first)]
    smaller = resized(first, leading, samples)
    return [smaller if runs(model, smaller) else first]


def sensitivities(simulation: Simulation, ops: Sequence[FusedOp], examples: Sequence[Example]) -> dict[int, float]:
    """The outputs' relative error, by the id of each op that has weights. It costs a forward pass for each."""
    noises = {op.head.id: Noise() for op in ops if op.layers}
    with simulation.switched(fake_quant=False):
        examples = _affordable(simulation.root, examples, max(len(noises), 1))
    for example in examples:
        with simulation.switched(fake_quant=False):
            expected = fresh(example)(simulation.root)
        for op in (op for op in ops if op.layers):
            with simulation.handled_by(functools.partial(_Alone, op, simulation)):
                noises[op.head.id].add(fresh(example)(simulation.root), expected)
    return {id: noise.relative for id, noise in noises.items()}
