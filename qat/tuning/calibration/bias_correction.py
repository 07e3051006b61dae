"""Bias correction (Nagel et al. 2019, arXiv:1906.04721): removes the mean error of each layer's output channels.

The error is measured on data, as in the paper's empirical variant. A layer can be corrected for its own weight's
rounding alone, or for all the error up to it. The second helps early layers, whose activations round coarsely. In late
layers it would fit noise, and suppress their few large values. So, unlike the paper, we try the second up to several
depths, with the first from there on, and keep what gives the least error in the model's outputs.
"""

import copy
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from qat.engine.ops.op import Arguments
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Site
from qat.engine.simulation import weighted
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.simulation import Simulation
from qat.support.distributed import over_ranks
from qat.tuning.calibration.measuring import by_channel

#: A mean error over few values is mostly chance, so a mean over n values is shrunk by n / (n + this).
_DOUBT = 32
#: The depths to try, as fractions of the number of layers.
_DEPTHS = (0, 0.125, 0.33, 1)


def _mean_response(call: LayerCall, weight: Tensor) -> Tensor:
    """The mean of each output channel with this weight and no bias.

    The layer is linear, so it runs on the mean input.
    """
    if call.is_product:
        return weight.float() @ call.input.reshape(-1, weight.shape[1]).mean(0, dtype=torch.float32)
    other = copy.copy(call)
    other.arguments = Arguments(call.arguments.op, tuple(call.arguments.args), call.arguments.kwargs)
    no_bias = weight.new_zeros(len(weight))
    if call.row.channel_axis is not None:  # In another layout than torch's usual one, the batch axis is not known.
        return by_channel(other.run(call.input, weight, no_bias), call.row.channel_axis).mean((0, 2)).float()
    batch = call.input if call.input.dim() == weight.dim() else call.input[None]
    return other.run(batch.mean(0, keepdim=True), weight, no_bias).flatten(2).mean((0, 2)).float()


class BiasCorrection:
    """Accumulates each layer's mean error: that of its `own` weight, and all the error `so_far`.

    Each batch runs twice: in float through `weigh` and `remember`, and then quantized through `correct`.
    """

    def __init__(self, simulation: Simulation, batches: int) -> None:
        self.quantizing, self.batches = Quantizing(simulation), batches
        zeros, channels = simulation.ranges.state.new_zeros, simulation.adjustments.correctable
        #: By site: each channel's summed error, and last the number of terms in each sum.
        self.own, self.so_far = ({site: zeros(size + 1) for site, size in channels.items()} for _ in range(2))
        self.float_sums: dict[int, deque[tuple[Tensor, torch.Size]]] = {}

    def weigh(self, site: Site, call: LayerCall) -> None:
        """Adds the error that rounding the layer's own weight causes on this float input."""
        if site.layer is None or site.id not in self.own or not call.input.numel():
            return
        operands = self.quantizing.operands(site, call.weight)
        error = _mean_response(call, call.weight - weighted.simulated_weight(site.layer, operands))
        if error.isfinite().all():
            self.own[site.id] += call.input.numel() * torch.cat((error, error.new_ones(1)))

    def remember(self, site: Site, output: Tensor, axis: int) -> Tensor:
        """Keeps the channel sums of the float output, for `correct` to compare with."""
        if site.id in self.so_far:
            sums = by_channel(output, axis).sum((0, 2), dtype=torch.float32)
            self.float_sums.setdefault(site.id, deque()).append((sums, output.shape))
        return output

    def correct(self, site: Site, output: Tensor, axis: int) -> Tensor:
        """Takes out this batch's own error at once, so that later layers correct only what is left."""
        if not self.float_sums.get(site.id):
            return output
        expected, shape = self.float_sums[site.id].popleft()
        error = expected - by_channel(output, axis).sum((0, 2), dtype=torch.float32)
        if shape != output.shape or not error.isfinite().all():
            return output
        count = output.numel() // len(error)
        error *= count / (count + _DOUBT / self.batches)
        self.so_far[site.id] += torch.cat((error, error.new_full((1,), count)))
        return output.add_(error.view(-1, *[1] * (-1 - axis)) / count)

    def candidates(self) -> Iterator[dict[int, Tensor]]:
        """For each depth, the corrections by site id. They are the same on all ranks."""
        over_ranks([*self.own.values(), *self.so_far.values()])
        sites = list(self.own)
        for depth in sorted({round(share * len(sites)) for share in _DEPTHS}):
            sums = {site: (self.so_far if index < depth else self.own)[site] for index, site in enumerate(sites)}
            yield {site: each[:-1] / each[-1] for site, each in sums.items() if each[-1] > 0}
