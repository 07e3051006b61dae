"""How closely the runtime's outputs follow the simulation's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qat.support.pytree import tensors_in

#: The default tolerance is this relative error, plus NOISE_FACTOR times what quantization itself causes:
#: one tie that rounds the other way early in a deep network changes the rounding of all that follows.
BASE_TOLERANCE = 0.01
NOISE_FACTOR = 2.0
LARGEST_TOLERANCE = 0.5


def default_tolerance(quantization_error: float) -> float:
    return min(BASE_TOLERANCE + NOISE_FACTOR * quantization_error, LARGEST_TOLERANCE)


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """The error of each element. Equal infinities and NaNs agree, and unequal integers (class indices) count as 1."""
    same = (a == b) | (a.isnan() & b.isnan())
    difference = (a.double() - b.double()) if a.is_floating_point() else torch.ones_like(a, dtype=torch.double)
    return torch.where(same, 0, difference).nan_to_num(math.inf, math.inf, math.inf)


@dataclass
class _Sums:
    """Sums of squares over one output: of the simulation, of the file's error, and of the quantization error."""

    signal: float = 0.0
    error: float = 0.0
    noise: float = 0.0

    def relative(self, squares: float) -> float:
        return math.sqrt(squares / max(self.signal, 1e-30))


class Agreement:
    """Accumulates the error of the runtime against the simulation, for each output, and judges it by a tolerance."""

    def __init__(self, tolerance: float | None) -> None:
        self.tolerance = tolerance
        self.outputs: dict[Any, _Sums] = {}
        self.largest_error = 0.0
        self.values = self.rows = self.same_top = 0

    def add(self, runtime: Any, simulated: Any, unquantized: Any, source: str = "") -> None:
        triples = zip(*map(tensors_in, (runtime, simulated, unquantized)), strict=True)
        for index, (got, expected, plain) in enumerate(triples):
            sums = self.outputs.setdefault((source, index), _Sums())
            if got.shape != expected.shape:
                sums.error = math.inf
                continue
            error = _difference(got, expected)
            size = expected.double().nan_to_num(0, 0, 0) if expected.is_floating_point() else torch.ones_like(error)
            self.values += error.numel()
            sums.signal += float(size.square().sum())
            sums.error += float(error.square().sum())
            if plain.shape == expected.shape:
                sums.noise += float(_difference(plain, expected).square().sum())
            if error.numel():
                self.largest_error = max(self.largest_error, float(error.abs().max()))
            if index == 0 and expected.dim() == 2 and expected.shape[1] > 1 and expected.is_floating_point():
                self.rows += len(expected)
                self.same_top += int((got.argmax(1) == expected.argmax(1)).sum())

    @classmethod
    def merged(cls, parts: Sequence["Agreement"]) -> "Agreement":
        """The agreement over all the samples that several ranks have compared."""
        whole = cls(parts[0].tolerance)
        for part in parts:
            whole.largest_error = max(whole.largest_error, part.largest_error)
            whole.values += part.values
            whole.rows += part.rows
            whole.same_top += part.same_top
            for output, sums in part.outputs.items():
                total = whole.outputs.setdefault(output, _Sums())
                total.signal += sums.signal
                total.error += sums.error
                total.noise += sums.noise
        return whole

    def _allowed(self, sums: _Sums) -> float:
        if self.tolerance is not None:
            return self.tolerance
        return default_tolerance(sums.relative(sums.noise))

    def summary(self) -> dict[str, Any]:
        """The figures of the output that is closest to its tolerance."""
        worst = max(self.outputs.values(), key=lambda sums: sums.relative(sums.error) - self._allowed(sums))
        return {
            "passed": worst.relative(worst.error) <= self._allowed(worst),
            "relative_error": worst.relative(worst.error),
            "tolerance": self._allowed(worst),
            "quantization_error": worst.relative(worst.noise),
            "max_abs_error": self.largest_error,
            "top1": self.same_top / self.rows if self.rows else None,
        }
