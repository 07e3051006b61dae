"""Whether a model treats the samples of a batch independently, so that a file of one batch size can serve any."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qat.exporting.capture.dynamic_shapes import enlivened, fresh
from qat.exporting.interface.boundary import like_a_file
from qat.support.examples import Example
from qat.support.pytree import leaves, map_tensors, tensors_in


def _has_batch(tensors: Sequence[Tensor], size: Sequence[int]) -> bool:
    return bool(size) and all(x.shape[:1] == size for x in tensors)


def are_independent(network: nn.Module, example: Example) -> bool:
    """Runs two different batches apart and together, in float. Every input and output must have its batch first."""
    inputs = tensors_in(first := enlivened(example))
    if not inputs or not _has_batch(inputs, inputs[0].shape[:1]):
        return False
    generator = torch.Generator().manual_seed(0)

    def other(x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x * (1.5 - torch.rand(x.shape, generator=generator))
        # Smaller ids and lengths are valid ones too, and a mask keeps its values.
        return (x if x.dtype == torch.bool else (x + 1) // 2).roll(1, -1)

    second = map_tensors(other, first)
    halves = iter(tensors_in(second))
    both = map_tensors(lambda x: torch.cat((x, next(halves))), first)
    try:
        results = [fresh(each)(like_a_file(network)) for each in (first, second, both)]
        *apart, together = map(tensors_in, results)
        numbers = [[leaf for _, leaf in leaves(result) if not isinstance(leaf, Tensor)] for result in results]
        joined = [torch.cat(pair) for pair in zip(*apart, strict=True)]
        return (
            _has_batch(apart[0], inputs[0].shape[:1])
            and not all(map(_close, *apart))  # Two batches with one result would hide any mixing.
            and all(map(_close, joined, together))
            and numbers[0] == numbers[2]
        )
    except Exception:  # Any failure means the same: the model does not take that batch.
        return False


def _close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.is_floating_point():
        return torch.equal(a, b)
    return a.allclose(b, 1e-3, 1e-3 * float(b.nan_to_num(0, 0, 0).abs().median()), equal_nan=True)
