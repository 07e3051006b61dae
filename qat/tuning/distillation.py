"""Distillation from the float model."""

from typing import Any

import torch
from torch import Tensor, nn

from qat.engine.copies import device_replica
from qat.engine.prepare import unwrapped
from qat.engine.simulation.simulation import simulation_of
from qat.engine.tracing.op_facts import MASK_LEVEL
from qat.support.errors import ConfigError
from qat.support.examples import Example
from qat.support.pytree import tensors_in


def looks_untrained(model: nn.Module) -> bool:
    """Training moves a norm's gains off 1, and some weights past the bound that torch draws them within."""
    weights = [w for module in model.modules() if isinstance(w := getattr(module, "weight", None), nn.Parameter)]
    if gains := [weight for weight in weights if weight.dim() == 1]:
        return all(bool((gain == 1).all()) for gain in gains)
    return bool(weights) and all(bool(weight.abs().max() <= weight[0].numel() ** -0.5) for weight in weights)


class Teacher:
    """A frozen float copy of a prepared model, as that is now."""

    def __init__(self, model: nn.Module) -> None:
        self.model = device_replica(unwrapped(model))
        simulation_of(self.model).detach()
        self.model.requires_grad_(False)

    @torch.no_grad()
    def predict(self, example: Example, module: str = "", method: str = "forward") -> Any:
        part = self.model.get_submodule(module)
        return example.placed_like(self.model)(part if method == "forward" else getattr(part, method))

    def loss(self, output: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """How far the model's `output` for these arguments is from the teacher's."""
        return distance(output, self.predict(Example(args, kwargs)))


def distance(output: Any, target: Any) -> Tensor:
    """The squared error over the target's variance. That suits logits, embeddings and regressions alike."""
    # Outputs that exist in training only, such as an auxiliary head's, come last.
    pairs = zip(tensors_in(output), tensors_in(target), strict=False)
    errors = []
    for got, expected in pairs:
        if got.requires_grad and got.shape == expected.shape and got.dim():
            # Masked logits would swamp the variance.
            kept = expected.isfinite() & ~((expected <= MASK_LEVEL) & ((got - expected).abs() < 1e-2 * expected.abs()))
            expected = torch.where(kept, expected.float(), 0)
            centre = expected.sum() / kept.sum().clamp(min=1) * (expected.numel() > 1)
            spread = torch.where(kept, expected - centre, 0).square().sum()
            errors.append(torch.where(kept, got.float() - expected, 0).square().sum() / spread.clamp(min=1e-12))
    if not errors:
        raise ConfigError(
            "Distillation found no output that the model has in both train and eval mode. Quantize a submodule that "
            "returns its predictions, or turn distillation off."
        )
    return torch.stack(errors).mean()
