"""Measures batch-norm statistics anew, on the quantized model as it is now."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from qat.engine.prepare import Model, unwrapped
from qat.engine.simulation.simulation import Simulation, simulation_of
from qat.support.distributed import many_ranks, over_ranks
from qat.support.examples import Example
from qat.support.torch_private import BatchNorm
from qat.tuning.calibration.calibrate import examples_in, undisturbed


def batch_norms(simulation: Simulation) -> dict[str, Any]:
    modules = {site.module: simulation.scopes[site.module].module for site in simulation.plan.sites}
    kind = BatchNorm
    return {name: m for name, m in modules.items() if isinstance(m, kind) and m.running_mean is not None}


def has_untrained_statistics(simulation: Simulation) -> bool:
    """In eval mode, such a model computes nothing like what it is about to train."""
    untouched = [bool((module.running_var == 1).all()) for module in batch_norms(simulation).values()]
    return 2 * sum(untouched) > len(untouched)


def reestimate_on(
    simulation: Simulation, modules: list[Any], examples: Iterable[Example], call: Callable[..., Any]
) -> None:
    momenta = [module.momentum for module in modules]
    counts = [module.num_batches_tracked.clone() for module in modules]
    with undisturbed(simulation), simulation.switched(observe=False, freeze_bn=False):
        try:
            for done, example in enumerate(examples):
                for module in modules:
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


def reestimate_batch_norm(model: Model, batches: Iterable[Any]) -> Model:
    """Sets every BN's statistics to their means over `batches`, on all ranks. Call it before BN is frozen.

    With few bits, weights flip between neighbouring values, and a running average lags behind the last flips.
    """
    simulation, network = simulation_of(model), unwrapped(model)
    examples = examples_in(batches, network, "reestimate_batch_norm")
    reestimate_on(simulation, list(batch_norms(simulation).values()), examples, network)
    return model
