"""The CPUs that an export is meant for."""

from dataclasses import dataclass

from qat.support.errors import require_one_of


@dataclass(frozen=True)
class Target:
    """What one family of CPUs allows in an int8 matrix product."""

    #: The largest weight magnitude in an integer matrix product, unless a qconfig states its own.
    weight_peak: int
    #: Whether the file may meet a CPU that sums pairs of uint8 x int8 products in 16 bits (AVX2).
    saturates: bool

    def overflows(self, activation_steps: int, weight_peak: int) -> bool:
        """Whether the sum of two products can exceed int16. `activation_steps` is the largest activation integer."""
        return self.saturates and 2 * activation_steps * weight_peak > 32767


TARGETS = {
    "x86": Target(weight_peak=63, saturates=True),
    "vnni": Target(weight_peak=127, saturates=False),
    "arm": Target(weight_peak=127, saturates=False),
}


def target_named(name: str) -> Target:
    require_one_of("target", name, TARGETS)
    return TARGETS[name]
