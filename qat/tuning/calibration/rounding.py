"""Gathers the covariance of each small layer's inputs, and runs GPTQ (`numerics.fitting.rounding`) with it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.simulation import Simulation
from qat.numerics.fitting.rounding import nudges
from qat.numerics.weights import entry_scales
from qat.support.distributed import over_ranks

#: Each batch contributes up to this many input vectors, and about this many values if the vectors are long.
_VECTORS, _VALUES = 4096, 1 << 19
#: With fewer vectors for each input, a covariance is mostly chance.
_VECTORS_PER_INPUT = 4


def _some(x: Tensor, axes: int, most: int) -> Tensor:
    """A repeatable sample of up to `most` rows, where the first `axes` dimensions of `x` index the rows."""
    count, generator = x.shape[:axes].numel(), torch.Generator().manual_seed(0)
    chosen = torch.arange(count) if count <= most else torch.randint(count, (most,), generator=generator)
    return x[torch.unravel_index(chosen.to(x.device), x.shape[:axes])].flatten(1)


def _patches(call: LayerCall, most: int) -> Tensor:
    """Up to `most` of the input patches that a convolution's kernel covers, as rows. The stride is ignored."""
    x = call.input if call.input.dim() == 4 else call.input[None]
    gaps = call.pair("dilation", 1)
    spans = [(size - 1) * gap + 1 for size, gap in zip(call.weight.shape[2:], gaps, strict=True)]
    # Padding matters only in a small image, where many patches include some of it.
    padding = [span // 2 if size < 8 * span else 0 for size, span in zip(x.shape[2:], spans, strict=True)]
    x = F.pad(x, (padding[1], padding[1], padding[0], padding[0])) if any(padding) else x
    windows = x.unfold(2, spans[0], 1).unfold(3, spans[1], 1)[..., :: gaps[0], :: gaps[1]]
    return _some(windows.movedim(1, 3), 3, most)


class InputCovariances:
    """Accumulates the input covariance of each layer that can get a nudge."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation, zeros = simulation, simulation.ranges.state.new_zeros
        #: By site id, as (groups, inputs + 1, inputs + 1): the sums of products of the inputs. A constant 1 is the last
        #: input, so the last column also holds their sums and their count.
        self.sums: dict[int, Tensor] = {}
        self.weights: dict[int, Tensor] = {}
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
        most = min(_VECTORS, max(_VALUES // (call.weight[0].numel() * call.groups), 16 * call.weight[0].numel()))
        vectors = _patches(call, most) if call.is_conv2d else _some(x.reshape(-1, x.shape[-1]), 1, most)
        vectors = vectors.float()
        if factors is not None:
            vectors = vectors / factors.values.repeat_interleave(vectors.shape[1] // len(factors.values))
        groups = F.pad(vectors.view(len(vectors), call.groups, -1).transpose(0, 1), (0, 1), value=1.0).double()
        if (products := groups.mT @ groups).isfinite().all():
            self.sums[site.id] += products

    def nudges(self) -> dict[int, Tensor]:
        """The flattened nudges by site id, for the layers that saw enough data. All ranks get the same."""
        over_ranks(self.sums.values())
        quantizing, found = Quantizing(self.simulation), {}
        for id, sums in self.sums.items():
            site, count = self.simulation.index.active[id], sums[0, -1, -1]
            assert site.layer is not None
            found[id] = sums.new_full(site.layer.shape, -torch.inf, dtype=torch.float32)
            if id in self.weights and count >= _VECTORS_PER_INPUT * sums.shape[1]:
                weight, _, scale, *_ = quantizing.operands(site, self.weights[id].float())
                assert scale is not None
                scales = entry_scales(weight, scale, site.layer.spec).expand_as(weight)
                mean = sums[:, :-1, -1:] / count
                # With bias correction, the mean error is removed later, so the inputs are centred.
                covariance = sums[:, :-1, :-1] / count - mean @ mean.mT * site.layer.spec.correct_bias
                # The variance of a constant input may round to just below zero.
                covariance += 1e-10 * torch.diag_embed(sums.diagonal(dim1=1, dim2=2)[:, :-1] / count)
                rows, scales = (each.reshape(len(sums), -1, sums.shape[1] - 1) for each in (weight, scales))
                found[id] = nudges(rows, scales, site.layer.spec.integer_range, covariance).view(site.layer.shape)
        over_ranks(found.values(), torch.distributed.ReduceOp.MAX)  # A rank knows only the branches that it took.
        return {id: each.flatten() for id, each in found.items() if each.isfinite().all() and each.any()}
