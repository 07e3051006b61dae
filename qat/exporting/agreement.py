"""How closely the runtime's outputs follow the simulation's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qat.exporting.interface import detections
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
    #: How many of the file's values there are, how many are numbers, and how many are not although float's are.
    values: int = 0
    numbers: int = 0
    lost: int = 0

    def relative(self, squares: float) -> float:
        return math.sqrt(squares / max(self.signal, 1e-30))


class Agreement:
    """Accumulates the error of the runtime against the simulation, for each output, and judges it by a tolerance."""

    def __init__(self, tolerance: float | None) -> None:
        self.tolerance = tolerance
        self.outputs: dict[Any, _Sums] = {}
        self.largest_error, self.has_detections = 0.0, False
        self.values = self.rows = self.same_top = 0

    def add(self, runtime: Any, simulated: Any, unquantized: Any, source: str = "") -> None:
        self.has_detections |= detections.are_detections(simulated)
        triples = zip(*map(tensors_in, detections.comparable(runtime, simulated, unquantized)), strict=True)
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
            sums.values += got.numel()
            sums.numbers += int(got.isfinite().sum())
            if plain.shape == expected.shape:
                sums.lost += int((plain.isfinite() & ~(got.isfinite() & expected.isfinite())).sum())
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
            whole.has_detections |= part.has_detections
            whole.values += part.values
            whole.rows += part.rows
            whole.same_top += part.same_top
            for output, sums in part.outputs.items():
                total = whole.outputs.setdefault(output, _Sums())
                vars(total).update({name: value + vars(sums)[name] for name, value in vars(total).items()})
        return whole

    def _allowed(self, sums: _Sums) -> float:
        if self.tolerance is not None:
            return self.tolerance
        if self.has_detections:
            # One box more or less is a large share of a few, and an untrained detector's boxes are all chance.
            return LARGEST_TOLERANCE + NOISE_FACTOR * sums.relative(sums.noise)
        return default_tolerance(sums.relative(sums.noise))

    def failures(self) -> list[str]:
        found, summary = [], self.summary()
        for (_, index), sums in self.outputs.items():
            if sums.lost:
                found.append(
                    f"output {index} has {sums.lost} NaNs or infinities where float has numbers "
                    "(leave the layer in front of a log, a root or a division in float)"
                )
            elif sums.values and not sums.numbers:
                found.append(f"output {index} is all NaN or infinite, in float too (check the weights and the example)")
        if not summary["passed"]:
            found.append(
                f"its outputs differ from the simulation's by {summary['relative_error']:.3g} (relative), "
                f"and the tolerance is {summary['tolerance']:.3g}"
            )
        return found

    def summary(self) -> dict[str, Any]:
        """The figures of the output that is closest to its tolerance, and the largest quantization error of any."""
        worst = max(self.outputs.values(), key=lambda sums: sums.relative(sums.error) - self._allowed(sums))
        return {
            "passed": worst.relative(worst.error) <= self._allowed(worst),
            "relative_error": worst.relative(worst.error),
            "tolerance": self._allowed(worst),
            "quantization_error": max(sums.relative(sums.noise) for sums in self.outputs.values()),
            "max_abs_error": self.largest_error,
            "top1": self.same_top / self.rows if self.rows else None,
        }
