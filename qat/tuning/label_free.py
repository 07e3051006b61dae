"""Quantization-aware training with no labels: the model learns to give what its float self gave."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qat.config.qconfig import FEW_BITS
from qat.engine.simulation.simulation import simulation_of
from qat.support.distributed import Ranks, over_ranks
from qat.support.errors import ConfigError
from qat.support.examples import Example
from qat.support.progress import stage
from qat.tuning.distillation import Teacher

#: Adam's step, as a share of a weight's root mean square. Fewer bits leave more to make up for.
_RELATIVE_RATE, _RELATIVE_RATE_AT_FEW_BITS = 1e-4, 2e-3
#: Gains and biases are not rounded, so every step of theirs shows at once, and a larger one only adds noise.
_VECTORS_RATE_AT_FEW_BITS = 2e-4
_WARM_UP, _CHECKS = 0.1, 5
#: A check that finds the model worse than after calibration undoes those steps, and multiplies the rates by this.
_BACKING_OFF = 0.25


def _optimizer(model: nn.Module, learning_rate: float | None) -> torch.optim.Optimizer:
    simulation = simulation_of(model)
    weights = [p for p in model.parameters() if p is not simulation.range_steps and p.is_floating_point()]
    trained: list[Any] = [p for p in weights if p.requires_grad] or [p.requires_grad_() for p in weights]
    few_bits = any(site.layer and site.layer.spec.bits <= FEW_BITS for site in simulation.plan.sites)
    for_vectors, for_matrices = (
        (_VECTORS_RATE_AT_FEW_BITS, _RELATIVE_RATE_AT_FEW_BITS) if few_bits else (_RELATIVE_RATE, _RELATIVE_RATE)
    )
    sizes = [float(p.detach().square().mean().sqrt()) for p in trained]
    # A weight that starts at zero, as half of a new adapter does, has no size of its own.
    smallest = min(filter(None, sizes), default=1.0)
    shares = (for_matrices if p.dim() > 1 else for_vectors for p in trained)
    rates = (learning_rate or share * (size or smallest) for share, size in zip(shares, sizes, strict=True))
    return torch.optim.Adam([{"params": [p], "lr": lr} for p, lr in zip(trained, rates, strict=True)], fused=True)


def _held_out_loss(model: nn.Module, teacher: Teacher, calls: Sequence[Example], ranks: Ranks) -> float:
    total = torch.zeros(1, device=simulation_of(model).ranges.state.device)
    with torch.no_grad():
        for call in calls[ranks.rank :: ranks.count]:
            total += teacher.loss_on(call.placed_like(model)(model), call)
    over_ranks([total])
    return float(total) / len(calls)


@torch.no_grad()
def _put_back(weights: list[Tensor], kept: list[Tensor]) -> None:
    for weight, values in zip(weights, kept, strict=True):
        weight.copy_(values)


def distill(
    model: nn.Module,
    teacher: Teacher,
    calls: Sequence[Example],
    held_out: Sequence[Example],
    steps: int,
    learning_rate: float | None = None,
) -> dict[str, Any]:
    """Trains a calibrated model, and leaves it with the weights that were best on the held-out calls.

    It stays in eval mode with its ranges frozen, so that it differs from the teacher only by quantization. All ranks
    call this, and each takes other batches. Returns the losses and the step that was kept, which may be 0.
    """
    ranks, simulation = Ranks.all(), simulation_of(model)
    simulation.switch("", observe=False, fake_quant=True, freeze_bn=True)
    optimizer, warm_up = _optimizer(model.eval(), learning_rate), max(_WARM_UP * steps, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    losses, best = {0: _held_out_loss(model, teacher, held_out, ranks)}, 0
    kept = [p.detach().to("cpu", copy=True) for p in weights]
    generator, epochs = torch.Generator().manual_seed(0), math.ceil(steps * ranks.count / len(calls))
    order = torch.cat([torch.randperm(len(calls), generator=generator) for _ in range(epochs)]).tolist()
    with stage("Distilling", steps) as advance, torch.enable_grad():
        for step, index in zip(range(1, steps + 1), order[ranks.rank :: ranks.count], strict=False):
            call = calls[index]
            loss = teacher.loss_on(call.placed_like(model)(model), call)
            if not loss.requires_grad:
                raise ConfigError("No gradient leads from the model's outputs to its weights. Leave steps out.")
            loss.backward()
            if ranks.count > 1:
                for weight in (weight for weight in weights if weight.grad is None):
                    weight.grad = torch.zeros_like(weight)  # Another rank's batch may have reached it.
                over_ranks(weight.grad for weight in weights)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            advance()
            if step == steps or step % math.ceil(steps / _CHECKS) == 0:
                losses[step] = _held_out_loss(model, teacher, held_out, ranks)
                if losses[step] < losses[best]:
                    best, kept = step, [p.detach().to("cpu", copy=True) for p in weights]
                elif not losses[step] <= losses[0]:
                    _put_back(weights, kept)
                    optimizer.state.clear()
                    schedule.base_lrs = [_BACKING_OFF * rate for rate in schedule.base_lrs]
                    for group in optimizer.param_groups:
                        group["lr"] *= _BACKING_OFF
    _put_back(weights, kept)
    return {"steps": steps, "kept_step": best, "loss_after_calibration": losses[0], "loss": losses[best]}
