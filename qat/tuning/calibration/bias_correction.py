"""Bias correction (Nagel et al. 2019, arXiv:1906.04721): removes the mean error of each layer's output channels.

The error is measured on data, as in the paper's empirical variant. It has two parts: what rounding the layer's own
weight causes, and what its inputs bring along. The second is partly chance, so it is shrunk by how far two halves of
the samples disagree.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from qat.config.qconfig import FEW_BITS
from qat.engine.ops.op import Arguments
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Layer
from qat.engine.simulation.weighted import Operands, simulated_input, without_outliers
from qat.numerics.fitting.rounding import agreed
from qat.support.distributed import over_ranks
from qat.tuning.calibration.measuring import by_channel
from qat.tuning.calibration.tape import Sides


def _summed_responses(call: LayerCall, x: Tensor, weight: Tensor) -> Tensor:
    """For each half of the samples: each output channel's mean with this weight and no bias, times the input's size.

    The layer is linear, so it runs on the sum of the samples.
    """
    if call.is_product:
        halves = x.reshape(-1, weight.shape[1]).tensor_split(2)
        return torch.stack([half.sum(0, dtype=torch.float32) for half in halves]) @ weight.float().T * weight.shape[1]
    other = copy.copy(call)
    other.arguments = Arguments(call.arguments.op, tuple(call.arguments.args), call.arguments.kwargs)
    no_bias = weight.new_zeros(len(weight))
    if call.row.channel_axis is not None:  # In another layout than torch's usual one, the batch axis is not known.
        mean = by_channel(other.run(x, weight, no_bias), call.row.channel_axis).mean((0, 2)).float()
        return mean.expand(2, -1) * x.numel() / 2
    batch = x if x.dim() == weight.dim() else x[None]
    sums = torch.stack([half.sum(0) for half in batch.tensor_split(2)])
    return other.run(sums, weight, no_bias).flatten(2).mean(2).float() * batch[0].numel()


def bias_correction(
    layer: Layer, sides: Sequence[Sides], operands: Operands, exact: Tensor, rounded: Tensor
) -> Tensor | None:
    """The same on all ranks. `exact` and `rounded` are the weight, for an input without factors."""
    own, inherited = (rounded.new_zeros(2, len(rounded), dtype=torch.float32) for _ in range(2))
    count = own.new_zeros(())
    exact = without_outliers(exact, operands.factors)
    error = exact - rounded
    for index, (in_float, quantized) in enumerate(sides):
        x = simulated_input(layer, quantized.input, operands.factors)
        found = _summed_responses(quantized, x, error), _summed_responses(quantized, in_float.input - x, exact)
        if all(each.isfinite().all() for each in found):
            own += found[0]
            inherited += found[1].roll(index, dims=0)  # Batches of one sample fill the halves in turn.
            count += x.numel()
    over_ranks([own, inherited, count])
    if not count:
        return None
    # Without a refit, correcting so large an inherited error left MobileNetV2 a fifth of its logits' spread.
    is_noisy = layer.spec.bits <= FEW_BITS and not layer.spec.tune_rounding
    return (own.sum(0) if is_noisy else own.sum(0) + agreed(*inherited)) / count
