"""A written file in one of its runtimes, beside the simulated network that it came from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor, nn

from qat.engine.simulation.remembering import Remembering, ReplicaResults
from qat.engine.simulation.simulation import Simulation
from qat.exporting.agreement import Agreement
from qat.exporting.capture.dynamic_shapes import fresh, resized, sizes
from qat.exporting.formats import format_of, open_in, open_tapped_in
from qat.exporting.interface.boundary import as_in_file, like_a_file
from qat.exporting.interface.loaded_model import Tapped
from qat.exporting.steps import Steps, compare_steps, compare_with_twin
from qat.support.errors import ExportError
from qat.support.examples import Example
from qat.support.pytree import map_tensors


class OpenFile:
    """An exported file in a runtime, which can be compared with the simulated network that it came from.

    It starts in the format's reference runtime. `network` is on the CPU, in eval mode, with fake quantization on.
    """

    def __init__(self, network: nn.Module, simulation: Simulation, path: Path) -> None:
        self.network, self.simulation, self.path = network, simulation, path
        self.format = format_of(path)
        self.runtime_name = self.format.reference
        self.runtime = open_in(self.runtime_name, path)
        self.tapped: Tapped | None = None
        #: For a format that cannot be tapped: writes the same file with its taps as outputs.
        self.write_twin: Callable[[Path], None] | None = None
        self.weights = ReplicaResults()

    def switch_to(self, runtime: str) -> None:
        if runtime != self.runtime_name:
            self.runtime, self.runtime_name, self.tapped = open_in(runtime, self.path), runtime, None

    def as_exported(self, example: Example) -> Example:
        """A copy that is `as_in_file`. That of a float64 model is in fp32, as its replica is."""
        copy = fresh(as_in_file(example))
        return (
            copy
            if self.runtime.signature.doubles
            else map_tensors(lambda x: x.float() if x.is_floating_point() else x, copy)
        )

    def takes(self, example: Example) -> bool:
        try:
            self.runtime.inputs(example)
        except ExportError:
            return False
        return True

    def simulated(self, example: Example) -> Any:
        """The simulation's result, `as_in_file`."""
        with self.simulation.handled_by(lambda: Remembering(self.simulation, self.weights)):
            return self.as_exported(example)(like_a_file(self.network))

    def unquantized(self, example: Example) -> Any:
        with self.simulation.switched(fake_quant=False):
            return self.as_exported(example)(like_a_file(self.network))

    def compare(self, agreement: Agreement, example: Example, source: str = "") -> Any:
        """Adds the example to the agreement, and returns the runtime's result."""
        expected = self.simulated(example), self.unquantized(example)
        result = example(self.runtime)
        agreement.add(as_in_file(result), *expected, source)
        return result

    def compare_steps(self, steps: Steps, example: Example) -> Sequence[Tensor]:
        """Adds the example to `steps`, and returns the file's flat outputs."""
        self.tapped, example = self.tapped or self._open_tapped(), self.as_exported(example)
        if (size := self.runtime.piece_size) is not None:  # A tap need not have its batch first.
            example = resized(example, [at for at in sizes(example) if at[1] == 0], size)
        outputs = compare_steps(steps, self.network, self.simulation, self.weights, self.tapped, example)
        if self.write_twin is not None:
            compare_with_twin(steps, self.runtime.outputs(self.runtime.inputs(example)), outputs)
        return outputs

    def _open_tapped(self) -> Tapped:
        if self.write_twin is None:
            return open_tapped_in(self.runtime_name, self.path)
        with TemporaryDirectory() as folder:
            self.write_twin(twin := Path(folder, f"twin{self.format.suffix}"))
            return open_tapped_in(self.runtime_name, twin)
