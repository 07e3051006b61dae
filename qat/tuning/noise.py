"""Signal-to-noise ratios, summed over batches."""

import math
from typing import Any

import torch
from torch import Tensor

from qat.support.pytree import tensors_in

#: What is shown for no noise at all. fp32 itself is not much more exact.
EXACT_DB = 120.0


def _power(x: Tensor) -> float:
    return float(x.square().sum())


def _count_clipped(error: Tensor, scale: Tensor) -> int:
    return int(torch.count_nonzero(error.abs_() > 0.501 * scale.abs()))


class Noise:
    """Accumulates the squared error of tensors against their references, and the references' own power."""

    def __init__(self) -> None:
        self.signal = self.noise = 0.0
        self.values = self.clipped = 0

    def add(self, got: Any, expected: Any, scale: Tensor | None = None) -> None:
        """Adds the tensors of `got` and `expected`.

        With a `scale`, a value off by over half of it counts as clipped.
        """
        for a, b in zip(tensors_in(got), tensors_in(expected), strict=False):
            if a.shape == b.shape and b.is_floating_point():
                error = a.float() - b.float()
                signal, noise = _power(b.float()), _power(error)
                if not math.isfinite(signal + noise):  # Rare, and masking costs more than all the rest.
                    finite = b.isfinite()
                    error = torch.where(finite, error, 0).nan_to_num(1e15, 1e15, 1e15)
                    signal, noise = _power(torch.where(finite, b.float(), 0)), _power(error.double())
                self.signal += signal
                self.noise += noise
                self.values += b.numel()
                self.clipped += 0 if scale is None else _count_clipped(error, scale)

    def add_clipped(self, rounded: Tensor, unrounded: Tensor, scale: Tensor) -> None:
        """For values that were added against another reference than what was rounded."""
        self.clipped += _count_clipped(rounded - unrounded, scale)

    @property
    def relative(self) -> float:
        """The L2 norm of the error over that of the reference."""
        return math.sqrt(self.noise / max(self.signal, 1e-30))

    @property
    def decibels(self) -> float | None:
        return min(-20 * math.log10(max(self.relative, 1e-30)), EXACT_DB) if self.values else None

    @property
    def clipped_share(self) -> float | None:
        return self.clipped / self.values if self.values else None
