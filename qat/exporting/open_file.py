"""A written file in one of its runtimes, beside the simulated network that it came from."""

from pathlib import Path
from typing import Any

from torch import nn

from qat.engine.simulation.simulation import Simulation
from qat.exporting.agreement import Agreement
from qat.exporting.capture.dynamic_shapes import fresh
from qat.exporting.formats import format_of, open_in
from qat.exporting.interface.packed_sequences import padded, taking_lengths
from qat.support.examples import Example


class OpenFile:
    """An exported file in a runtime, which can be compared with the simulated network that it came from.

    It starts in the format's reference runtime. `network` is on the CPU, in eval mode, with fake quantization on.
    """

    def __init__(self, network: nn.Module, simulation: Simulation, path: Path) -> None:
        self.network, self.simulation, self.path = network, simulation, path
        self.format = format_of(path)
        self.runtime_name = self.format.reference
        self.runtime = open_in(self.runtime_name, path)

    def switch_to(self, runtime: str) -> None:
        if runtime != self.runtime_name:
            self.runtime, self.runtime_name = open_in(runtime, self.path), runtime

    def compare(self, agreement: Agreement, example: Example, source: str = "") -> Any:
        """Adds the example to the agreement, and returns the runtime's result."""
        example, simulate = padded(example), taking_lengths(self.network)
        result = example(self.runtime)
        simulated = fresh(example)(simulate)
        with self.simulation.switched(fake_quant=False):
            unquantized = fresh(example)(simulate)
        agreement.add(padded(result), simulated, unquantized, source)
        return result
