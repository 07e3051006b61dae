"""Iterative weight freezing: pins low-bit weights that keep flipping between two neighbouring levels."""

from typing import Any

import torch
from torch import Tensor, nn

from qat.config.qconfig import FEW_BITS
from qat.engine.planning.plan import Site
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.simulation import simulation_of
from qat.engine.simulation.weighted import entry_scales
from qat.numerics.grid import to_integers

#: The weight of the newest optimizer step in the moving averages.
MOMENTUM = 0.02
#: A weight is frozen once it reverses direction in more than this fraction of the steps.
LIMIT = 0.05


class OscillationFreezer:
    """Iterative weight freezing (Nagel et al. 2022, arXiv:2203.11086), for weights of up to 4 bits.

    It tracks how often each weight's integer reverses direction. A weight that does so too often is pinned to its
    average integer. The threshold is constant here, where the paper also anneals it. It acts on the per-channel weights
    of convolutions and linear layers.

    Args:
        model: A prepared model.

    Example:
        >>> import qat, torch
        >>> x = torch.randn(4, 8)
        >>> model = qat.prepare(torch.nn.Linear(8, 2), qat.QConfig.static(weight_bits=4), (x,))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> freezer = qat.OscillationFreezer(model)
        >>> model(x).square().mean().backward()
        >>> _ = optimizer.step()
        >>> freezer.step()
    """

    def __init__(self, model: nn.Module) -> None:
        self.simulation = simulation_of(model)
        parameters = dict(self.simulation.root.named_parameters())
        self.sites: dict[str, Site] = {}
        for site in self.simulation.plan.sites:
            layer, row = site.layer, site.weighted
            if layer is None or row is None or row.kind == "lookup" or row.weight_axis != 0:
                continue
            is_parameter = layer.weight in parameters and parameters[layer.weight].shape == layer.shape
            if is_parameter and layer.spec.bits <= FEW_BITS and layer.spec.per_channel:
                self.sites[layer.weight] = site
        #: By weight: its integers, the direction of their last change, how often that reverses, and their average.
        self.state: dict[str, list[Tensor]] = {}

    @torch.no_grad()
    def step(self) -> None:
        """Updates the statistics and puts frozen weights back on their levels. Call it after each optimizer step."""
        quantizing = Quantizing(self.simulation)
        for name, site in self.sites.items():
            weight, layer = self.simulation.root.get_parameter(name), site.layer
            if layer is None or not weight.requires_grad or not self.simulation.phases[site.module].fake_quant:
                continue
            operands: Any = quantizing.operands(site, weight)
            factors = quantizing.equalized(site, torch.ones_like(weight))
            factors = torch.where(factors > 0, factors, 1.0)
            scales = entry_scales(layer, operands) / factors
            offset = operands.weight / factors - weight  # Calibration's nudge.
            now = to_integers(weight + offset, scales, *layer.spec.integer_range)
            if name not in self.state:
                self.state[name] = [now, torch.zeros_like(now), torch.zeros_like(now), now.clone()]
            last, direction, frequency, average = (each.to(now.device) for each in self.state[name])
            frozen = frequency > LIMIT
            change = torch.where(frozen, 0, (now - last).sign())
            frequency = torch.where(frozen, frequency, frequency.lerp((change * direction < 0).float(), MOMENTUM))
            average = torch.where(frozen, average, average.lerp(now, MOMENTUM))
            self.state[name] = [now, torch.where(change == 0, direction, change), frequency, average]
            weight.copy_(torch.where(frequency > LIMIT, average.round() * scales - offset, weight))
