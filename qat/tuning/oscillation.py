"""Freezes low-bit weights that keep flipping between two neighbouring values."""

from typing import Any

import torch
from torch import Tensor, nn

from qat.config.qconfig import FEW_BITS
from qat.engine.simulation.quantizing import Quantizing
from qat.engine.simulation.simulation import simulation_of
from qat.numerics.grid import to_integers
from qat.numerics.weights import entry_scales

#: The step of the moving averages, and the share of the steps in which a weight may reverse before it is frozen.
MOMENTUM, LIMIT = 0.02, 0.05


class OscillationFreezer:
    """Call `step()` after each optimizer step. It acts on per-channel conv and linear weights of up to 4 bits."""

    def __init__(self, model: nn.Module) -> None:
        self.simulation = simulation_of(model)
        parameters = dict(self.simulation.root.named_parameters())
        self.sites = {
            site.layer.weight: site
            for site in self.simulation.plan.sites
            if site.layer
            and (row := site.weighted)
            and row.kind != "lookup"
            and row.weight_axis == 0
            and site.layer.spec.bits <= FEW_BITS
            and site.layer.spec.per_channel
            if site.layer.weight in parameters and parameters[site.layer.weight].shape == site.layer.shape
        }
        #: By weight: its integers, the direction of their last change, how often that reverses, and their average.
        self.state: dict[str, list[Tensor]] = {}

    @torch.no_grad()
    def step(self) -> None:
        quantizing = Quantizing(self.simulation)
        for name, site in self.sites.items():
            weight, layer = self.simulation.root.get_parameter(name), site.layer
            if layer is None or not weight.requires_grad or not self.simulation.phases[site.module].fake_quant:
                continue
            operands: Any = quantizing.operands(site, weight)
            factors = quantizing.equalized(site, torch.ones_like(weight))
            steps = entry_scales(operands.weight, operands.scale, layer.spec) / factors
            offset = operands.weight / factors - weight  # Calibration's nudge.
            now = to_integers(weight + offset, steps, *layer.spec.integer_range)
            if name not in self.state:
                self.state[name] = [now, torch.zeros_like(now), torch.zeros_like(now), now.clone()]
            last, direction, frequency, average = (each.to(now.device) for each in self.state[name])
            frozen = frequency > LIMIT
            change = torch.where(frozen, 0, (now - last).sign())
            frequency = torch.where(frozen, frequency, frequency.lerp((change * direction < 0).float(), MOMENTUM))
            average = torch.where(frozen, average, average.lerp(now, MOMENTUM))
            self.state[name] = [now, torch.where(change == 0, direction, change), frequency, average]
            weight.copy_(torch.where(frequency > LIMIT, average.round() * steps - offset, weight))
