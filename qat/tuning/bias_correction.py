"""Takes out the shift that quantization gives each layer's output channels, from the first layer to the last."""

from collections import deque

import torch
from torch import Tensor

from qat.engine.plan import Site
from qat.engine.simulation import Simulation
from qat.tuning.measuring import by_channel, over_ranks

#: A mean error over few values is mostly chance, so it counts by n / (n + this).
_DOUBT = 32


class BiasCorrection:
    """Each batch runs twice: through `remember` in float, and then through `correct` quantized."""

    def __init__(self, simulation: Simulation) -> None:
        zeros = simulation.ranges.state.new_zeros
        #: By site: each channel's summed error, and last the number of values in each sum.
        self.errors = {site: zeros(channels + 1) for site, channels in simulation.adjustments.correctable.items()}
        self.float_sums: dict[int, deque[tuple[Tensor, torch.Size]]] = {}

    def remember(self, site: Site, output: Tensor, axis: int) -> Tensor:
        if site.id in self.errors:
            sums = by_channel(output, axis).sum((0, 2), dtype=torch.float32)
            self.float_sums.setdefault(site.id, deque()).append((sums, output.shape))
        return output

    def correct(self, site: Site, output: Tensor, axis: int) -> Tensor:
        """Applies the estimate at once, so that later layers correct only what is left."""
        if not self.float_sums.get(site.id):
            return output
        expected, shape = self.float_sums[site.id].popleft()
        error = expected - by_channel(output, axis).sum((0, 2), dtype=torch.float32)
        if shape == output.shape and error.isfinite().all():
            self.errors[site.id] += torch.cat((error, error.new_full((1,), output.numel() // len(error))))
        return output.add_(self._estimate(site.id).view(-1, *[1] * (-1 - axis)))

    def _estimate(self, site: int) -> Tensor:
        return self.errors[site][:-1] / (self.errors[site][-1] + _DOUBT)

    def corrections(self) -> dict[int, Tensor]:
        over_ranks(self.errors.values())
        return {site: self._estimate(site) for site, error in self.errors.items() if error[-1] > 0}
