"""What the writers of `.tflite` and `.pte` files share: they hand a lowered graph to the format's own converter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch import Tensor, nn

from qat.engine.simulation.simulation import Simulation
from qat.exporting.capture.capture import Captured
from qat.exporting.capture.dynamic_shapes import fresh
from qat.exporting.capture.failures import exporting
from qat.exporting.mobile import patterns
from qat.exporting.mobile.lowering import XnnpackLowering
from qat.exporting.pt2.lowering import FloatLowering
from qat.exporting.pt2.marked import marked_module, without_taps
from qat.exporting.pt2.writer import LOWERINGS
from qat.support.pytree import tensors_in
from qat.support.quiet import without_native_logs


class MobileWriter(ABC):
    """A subclass names its lowering, and has `convert`."""

    lowering: type[XnnpackLowering]

    def __init__(self, captured: Captured, simulation: Simulation) -> None:
        self.captured, self.simulation, self.marked = captured, simulation, marked_module(captured, LOWERINGS)
        self.plain = without_taps(self.marked, captured)
        self.steps = {key: str(index) for index, key in enumerate(captured.taps)}

    @abstractmethod
    def convert(self, module: FloatLowering, inputs: Sequence[Tensor], metadata: str) -> bytes:
        """The file's content. It stores the metadata under `METADATA_KEY`."""

    def _save(self, module: FloatLowering, path: Path) -> None:
        inputs = tuple(x.contiguous() for x in tensors_in(fresh(self.captured.example)))
        with exporting(), without_native_logs():
            content = self.convert(nn.Module.eval(module), inputs, self.captured.metadata(self.steps))
        path.write_bytes(content)

    def write(self, path: Path) -> None:
        self._save(self.lowering(self.plain, self.captured, self.simulation), path)

    def write_tapped(self, path: Path) -> None:
        """The same file with its taps as further outputs. A converter leaves no way to add them afterwards."""
        self._save(self.lowering(self.marked, self.captured, self.simulation), path)

    def write_float(self, path: Path) -> None:
        self._save(FloatLowering(patterns.for_float_baseline(self.plain), self.captured), path)

    def explaining(self) -> AbstractContextManager[None]:
        return nullcontext()
