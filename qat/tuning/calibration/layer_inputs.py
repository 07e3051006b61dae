"""The statistics of a layer's inputs that its rounding is fitted to, over all batches and ranks."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.config.qconfig import FEW_BITS
from qat.engine.ops.weighted import LayerCall
from qat.engine.planning.plan import Layer
from qat.engine.simulation.weighted import equalized_input, simulated_input
from qat.numerics.activations import Factors
from qat.support.distributed import over_ranks
from qat.tuning.calibration.tape import Sides

#: A covariance takes the square of this in memory, so wider inputs are cut into blocks that are rounded apart.
_WIDEST = 5120
#: Above 4 bits a convolution gains little from more, and its covariance would cost more than the layer itself.
_WIDEST_AT_MANY_BITS = 640
#: How many input vectors to sample for each input of a block, unless they would hold fewer or more values than this.
_VECTORS_PER_INPUT, _FEWEST_VALUES, _MOST_VALUES = 32, 1 << 19, 1 << 25
#: A ratio of two variances on the same vectors needs few of them. This is for each half.
_VECTORS_FOR_VARIANCE = 512


def blocks_of(layer: Layer) -> int:
    """Into how many equal blocks of channels the inputs of each group are cut."""
    channels, size = layer.shape[1], math.prod(layer.shape[1:])
    widest = _WIDEST_AT_MANY_BITS if len(layer.shape) > 2 and layer.spec.bits > FEW_BITS else _WIDEST
    return next((n for n in range(1, channels) if not channels % n and size // n <= widest), channels)


def in_blocks(weight: Tensor, layer: Layer) -> Tensor:
    """(groups x blocks, outputs of a group, inputs of a block)."""
    blocks = blocks_of(layer)
    return weight.reshape(layer.groups, len(weight) // layer.groups, blocks, -1).transpose(1, 2).flatten(0, 1)


def from_blocks(weight: Tensor, layer: Layer) -> Tensor:
    """A row for each output channel."""
    return weight.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(2).flatten(0, 1)


def _vectors(call: LayerCall, x: Tensor, most: int) -> Tensor:
    """A repeatable sample of the rows or patches that the weight multiplies, in order. A stride is ignored."""
    if call.is_product:
        x, axes = x.reshape(-1, x.shape[-1]), 1
    else:
        x, axes = x if x.dim() == call.weight.dim() else x[None], call.weight.dim() - 1
        gaps = torch.tensor(call.arguments.get("dilation", 1)).expand(axes - 1).tolist()
        spans = [(size - 1) * gap + 1 for size, gap in zip(call.weight.shape[2:], gaps, strict=True)]
        # Padding matters only in a small input, where many patches include some of it.
        is_padded = call.arguments.get("padding", 0) not in (0, "valid", (0,) * len(spans), [0] * len(spans))
        padding = [span // 2 * (is_padded and size < 8 * span) for size, span in zip(x.shape[2:], spans, strict=True)]
        x = F.pad(x, [end for each in reversed(padding) for end in (each, each)]) if any(padding) else x
        for axis, (span, gap) in enumerate(zip(spans, gaps, strict=True), 2):
            x = x.unfold(axis, span, 1)[..., ::gap]
        x = x.movedim(1, axes)
    count = x.shape[:axes].numel()
    if count <= most:
        return x.flatten(axes).flatten(0, axes - 1).float()
    chosen = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most].sort().values
    return x[torch.unravel_index(chosen.to(x.device), x.shape[:axes])].flatten(1).float()


def _samples(layer: Layer, sides: Sequence[Sides], factors: Factors | None) -> tuple[list[Tensor], list[Tensor]]:
    """For each batch: vectors of the quantized model's equalized input, and how much more the float model's are."""
    size = math.prod(layer.shape[1:])
    per_input = _VECTORS_PER_INPUT if layer.spec.bits <= FEW_BITS or len(layer.shape) == 2 else _VECTORS_PER_INPUT // 4
    values = per_input * size // blocks_of(layer) * size * layer.groups
    most = math.ceil(min(max(values, _FEWEST_VALUES), _MOST_VALUES) / (size * layer.groups * max(len(sides), 1)))
    inputs, errors = [], []
    for exact, quantized in sides:
        x = _vectors(quantized, simulated_input(layer, quantized.input, factors), most)
        error = _vectors(exact, exact.input, most) - x
        if factors is not None:
            per_value = factors._replace(values=factors.values.repeat_interleave(x.shape[1] // len(factors.values)))
            x, error = equalized_input(x, per_value), equalized_input(error, per_value)
        if not math.isfinite(x.norm() ** 2 + error.norm() ** 2):
            continue
        inputs.append(x)
        errors.append(error)
    return inputs, errors


class InputMoments:
    """Means over the input vectors of the quantized model, in the blocks of `in_blocks`.

    Args:
        layer: The layer's entry in the plan.
        sides: Its calls on this rank.
        weight: Its equalized weight, in blocks.
        factors: Those of its input.
    """

    def __init__(self, layer: Layer, sides: Sequence[Sides], weight: Tensor, factors: Factors | None) -> None:
        groups, outputs, size = weight.shape
        inputs, errors = _samples(layer, sides, factors)
        sums = weight.new_zeros(2, groups * size)
        count = weight.new_tensor(float(sum(map(len, inputs))))
        for x, error in zip(inputs, errors, strict=True):
            sums += torch.stack((x.sum(0), error.sum(0)))
        over_ranks([sums, count])
        self.count = float(count)
        # Bias correction removes the mean error, so with it the inputs are centred.
        means = sums / max(self.count, 1) * layer.spec.correct_bias
        #: Of `input x input`.
        self.products = weight.new_zeros(groups, size, size)
        #: Of `error that the input brings to the output x input`, summed over each half of the vectors.
        self.drifts = weight.new_zeros(2, groups, outputs, size)
        #: Some of this rank's vectors, as the float model and as the quantized one has them.
        self.pairs: list[tuple[Tensor, Tensor]] = []
        for half, drift in enumerate(self.drifts):
            if inputs:
                x, error = (
                    torch.cat([batch.tensor_split(2)[(half + index) % 2] for index, batch in enumerate(each)])
                    .sub_(mean)
                    .view(-1, groups, size)
                    .transpose(0, 1)
                    for each, mean in zip((inputs, errors), means, strict=True)
                )
                self.products.baddbmm_(x.mT, x)
                drift += (weight @ error.mT) @ x if 2 * outputs < size else weight @ (error.mT @ x)
                stride = max(x.shape[1] // _VECTORS_FOR_VARIANCE, 1)
                self.pairs.append((x[:, ::stride] + error[:, ::stride], x[:, ::stride].clone()))
        over_ranks([self.products, self.drifts])
        self.products /= max(self.count, 1)
        self.drifts /= max(self.count, 1)

    def output_variances(self, exact: Tensor, refitted: Tensor) -> Tensor:
        """(2, groups, outputs), up to one factor: in the float model, and with `refitted` in the quantized one."""
        variances = exact.new_zeros(2, *exact.shape[:2])
        for pair in self.pairs:
            for variance, vectors, weight in zip(variances, pair, (exact, refitted), strict=True):
                variance += (vectors @ weight.mT).square_().sum(1)
        over_ranks([variances])
        return variances
