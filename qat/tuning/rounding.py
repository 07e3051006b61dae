"""Gathers the covariance of each small layer's inputs, and tunes the rounding of its weight to that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.engine.layer_call import LayerCall
from qat.engine.plan import Site
from qat.engine.run import Run
from qat.engine.simulation import Simulation
from qat.numerics.rounding import nudges
from qat.numerics.weights import weight_steps
from qat.tuning.measuring import over_ranks

#: About how many input vectors each batch contributes.
_VECTORS = 4096
#: With fewer vectors for each input, a covariance is mostly chance.
_VECTORS_PER_INPUT = 4


class InputCovariances:
    def __init__(self, simulation: Simulation) -> None:
        self.simulation, zeros = simulation, simulation.ranges.state.new_zeros
        self.sums: dict[int, Tensor] = {}
        self.weights: dict[int, Tensor] = {}
        #: By site and group: the sums of products of the inputs, with a constant 1 as the last input.
        for id in simulation.adjustments.nudgeable:
            layer = simulation.index.active[id].layer
            assert layer is not None
            size = torch.Size(layer.shape[1:]).numel() + 1
            self.sums[id] = zeros(layer.groups, size, size, dtype=torch.double)

    def add(self, site: Site, call: LayerCall) -> None:
        if site.id not in self.sums or not call.input.numel():
            return
        self.weights[site.id], x = call.weight, call.input
        factors = self.simulation.adjustments.factors.get(site.inputs[0].quantizer) if site.inputs else None
        if call.name == "conv2d":
            x, kernel = x if x.dim() == 4 else x[None], call.weight.shape[2:]
            dilation = call.arguments.get("dilation", 1)
            stride = max(round((x[:, 0].numel() / _VECTORS) ** 0.5), 1) | 1
            reach = [n * (dilation if isinstance(dilation, int) else max(dilation)) // 2 for n in kernel]
            # Padding is left out where the image is large enough, or a stride would give it too much weight.
            padding = [0 if size > 4 * n else n for size, n in zip(x.shape[2:], reach, strict=True)]
            vectors = F.unfold(x.float(), kernel, dilation, padding, stride).mT.flatten(0, 1)
        else:
            vectors = x.reshape(-1, x.shape[-1])[:: x.numel() // x.shape[-1] // _VECTORS + 1].float()
        if factors is not None:
            vectors = vectors / factors.values.repeat_interleave(vectors.shape[1] // len(factors.values))
        groups = F.pad(vectors.view(len(vectors), call.groups, -1).transpose(0, 1), (0, 1), value=1.0).double()
        if (products := groups.mT @ groups).isfinite().all():
            self.sums[site.id] += products

    def nudges(self) -> dict[int, Tensor]:
        over_ranks(self.sums.values())
        run, found = Run(self.simulation, observing=False), {}
        for id, sums in self.sums.items():
            site, count = self.simulation.index.active[id], sums[0, -1, -1]
            assert site.layer is not None
            found[id] = sums.new_zeros(site.layer.shape, dtype=torch.float32)
            if id in self.weights and count >= _VECTORS_PER_INPUT * sums.shape[1]:
                weight, _, scale, *_ = run.resolve(site, site.layer, self.weights[id].float(), None, None, False)
                assert scale is not None
                steps, mean = weight_steps(weight, scale, site.layer.spec).expand_as(weight), sums[:, :-1, -1:] / count
                # Bias correction takes care of the mean, if there is any.
                covariance = sums[:, :-1, :-1] / count - mean @ mean.mT * site.layer.spec.correct_bias
                rows, steps = (each.reshape(len(sums), -1, sums.shape[1] - 1) for each in (weight, steps))
                found[id] = nudges(rows, steps, site.layer.spec.integer_range, covariance).view(site.layer.shape)
        over_ranks(found.values(), torch.distributed.ReduceOp.MAX)  # A rank knows only the branches that it took.
        return {id: each.flatten() for id, each in found.items() if each.any()}
