"""Knowledge distillation from the float model into the quantized one."""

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


class Teacher:
    """A frozen float copy of a prepared model, for distillation (Hinton et al. 2015, arXiv:1503.02531).

    The paper matches softened class probabilities. Our loss is the squared error of the outputs over the variance of
    the teacher's, which needs no temperature and also suits embeddings and regression.

    Args:
        model: A prepared model that is already trained. The copy has the weights that it has now.

    Example:
        >>> import qat, torch
        >>> x = torch.randn(4, 8)
        >>> model = qat.prepare(torch.nn.Linear(8, 2), example_inputs=(x,))
        >>> teacher = qat.Teacher(model)
        >>> teacher.loss(model(x), x).backward()
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = device_replica(unwrapped(model))
        simulation_of(self.model).detach()
        self.model.requires_grad_(False)
        original = simulation_of(model).original
        original.was_distilled = original.was_distilled or not original.was_trained

    @torch.no_grad()
    def predict(self, example: Example, module: str = "", method: str = "forward") -> Any:
        """The teacher's output for the example. `module` and `method` choose a part of it to call."""
        part = self.model.get_submodule(module)
        return example.placed_like(self.model)(part if method == "forward" else getattr(part, method))

    def loss(self, output: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """The distillation loss, a scalar to add to the task's loss. See the class for an example.

        Args:
            output: What the quantized model returned.
            *args: The positional arguments that it was called with.
            **kwargs: The keyword arguments that it was called with.
        """
        return distance(output, self.predict(Example(args, kwargs)))


def distance(output: Any, target: Any, needs_gradient: bool = True) -> Tensor:
    """`sum((output - target)²) / sum((target - mean(target))²)`, averaged over the output tensors."""
    # Outputs that exist in training only, such as an auxiliary head's, come last.
    pairs = zip(tensors_in(output), tensors_in(target), strict=False)
    errors = []
    for got, expected in pairs:
        if (
            (got.requires_grad if needs_gradient else got.is_floating_point())
            and got.shape == expected.shape
            and got.dim()
        ):
            # Masked logits would swamp the variance.
            masked = (expected <= MASK_LEVEL) & ((got - expected).abs() < 1e-2 * expected.abs())
            kept = expected.isfinite() & ~masked
            expected = torch.where(kept, expected.float(), 0)
            # A single value has no variance, so it is not centred.
            centre = expected.sum() / kept.sum().clamp(min=1) * (expected.numel() > 1)
            spread = torch.where(kept, expected - centre, 0).square().sum()
            errors.append(torch.where(kept, got.float() - expected, 0).square().sum() / spread.clamp(min=1e-12))
    if not errors:
        raise ConfigError(
            "Distillation found no output that the model has in both train and eval mode. Quantize a submodule that "
            "returns its predictions, or turn distillation off."
        )
    return torch.stack(errors).mean()
