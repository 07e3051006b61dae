"""BN re-estimation: measures the batch-norm statistics again, on the quantized model as it is now."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from qat.engine.prepare import unwrapped
from qat.engine.simulation.simulation import Simulation, simulation_of
from qat.support.distributed import many_ranks, over_ranks
from qat.support.examples import Example
from qat.support.torch_private import BatchNorm
from qat.tuning.calibration.calibrate import examples_in, undisturbed


def batch_norms(simulation: Simulation) -> dict[str, Any]:
    """The model's batch norms that keep running statistics, by name."""
    modules = {site.module: simulation.scopes[site.module].module for site in simulation.plan.sites}
    kind = BatchNorm
    return {name: m for name, m in modules.items() if isinstance(m, kind) and m.running_mean is not None}


def has_untrained_statistics(simulation: Simulation) -> bool:
    """Whether most batch norms still have their initial variance of 1.

    In eval mode, such a model computes something very different from what it computes in training.
    """
    untouched = [bool((module.running_var == 1).all()) for module in batch_norms(simulation).values()]
    return 2 * sum(untouched) > len(untouched)


def reestimate_on(
    simulation: Simulation, modules: list[Any], examples: Iterable[Example], call: Callable[..., Any]
) -> None:
    """Re-estimates the statistics of `modules` by running `call` on the examples."""
    momenta = [module.momentum for module in modules]
    counts = [module.num_batches_tracked.clone() for module in modules]
    with undisturbed(simulation), simulation.switched(observe=False, freeze_bn=False):
        try:
            for done, example in enumerate(examples):
                for module in modules:
                    # This momentum makes the running average a plain mean over the batches.
                    module.training, module.momentum = True, 1 / (done + 1)
                example(call)
        finally:
            for module, momentum, count in zip(modules, momenta, counts, strict=True):
                module.momentum = momentum
                module.num_batches_tracked.copy_(count)
        if many_ranks() and modules:
            statistics = [each for module in modules for each in (module.running_mean, module.running_var)]
            over_ranks(statistics)
            for each in statistics:
                each /= dist.get_world_size()


def reestimate_batch_norm[Model: nn.Module](model: Model, batches: Iterable[Any]) -> Model:
    """Sets every batch norm's statistics to their means over `batches`, across all ranks.

    This is BN re-estimation (Nagel et al. 2022, arXiv:2203.11086). With few bits, weights flip between neighbouring
    levels, and a running average lags behind the last flips. Call it just before BN is frozen.

    Args:
        model: A prepared model. It is changed in place, and returned.
        batches: The model's inputs without labels. Each is a tensor, a tuple of arguments or a dict of keywords.

    Example:
        >>> import qat, torch
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
        >>> batches = [torch.randn(4, 3, 8, 8) for _ in range(4)]
        >>> model = qat.prepare(model, example_inputs=batches[0])
        >>> model = qat.reestimate_batch_norm(model, batches)
        >>> model = qat.set_phase(model, freeze_bn=True)
    """
    simulation, network = simulation_of(model), unwrapped(model)
    examples = examples_in(batches, network, "reestimate_batch_norm")
    reestimate_on(simulation, list(batch_norms(simulation).values()), examples, network)
    return model
