"""Makes a model's own evaluation code run on the exported file."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qat.config.names import lineage
from qat.engine.simulation.simulation import simulation_of
from qat.exporting.agreement import Agreement
from qat.exporting.interface import detections
from qat.exporting.interface.view import part_of
from qat.exporting.open_file import OpenFile
from qat.exporting.write import write_candidate
from qat.support.errors import ExportError
from qat.support.examples import Example, batch_size
from qat.support.overriding import overriding
from qat.support.pytree import map_tensors

#: With fixed sizes, each other size in the evaluation takes an export of its own.
_MOST_SIZES = 3


class Serving:
    """Runs the exported file in place of the network. A call of a part, or with other arguments, is exported too.

    Args:
        shipped: The file under check.
        network: The name of the exported module in the replica.
        replica: The CPU copy of the model that the file came from.
        folder: Where the files for other calls go.
        method: The module's method that was exported.
    """

    def __init__(
        self, shipped: OpenFile, network: str, replica: nn.Module, folder: Path, method: str = "forward"
    ) -> None:
        self.shipped, self.network, self.replica, self.folder = shipped, network, replica, folder
        #: By module name and method.
        self.files: dict[tuple[str, str], list[OpenFile]] = {(network, method): [shipped]}
        self.callee = network, method
        self.used_other_files = False
        #: The evaluation's first call of the shipped file.
        self.first_call: Example | None = None
        #: How many samples each file has run on, in the latest evaluation.
        self.samples: Counter[OpenFile] = Counter()
        self._busy = False

    @contextmanager
    def installed(self, model: nn.Module, agreement: Agreement, compared_samples: int) -> Iterator[None]:
        """Makes `model` run the file, in its current runtime. `model` is the replica, or a copy on any device.

        The first `compared_samples` also run through the simulation, into `agreement`.
        """
        self.agreement, self.compared_samples = agreement, compared_samples
        self.samples = Counter()
        #: A failure is kept until the evaluation ends, because other ranks may be waiting in its collectives.
        self.failure: ExportError | None = None
        with self._replacing(model):
            yield

    @contextmanager
    def _replacing(self, model: nn.Module) -> Iterator[None]:
        simulation = simulation_of(model)
        names = {module: name for name, module in model.named_modules()}
        holders = {name for module in simulation.quantized_modules for name in lineage(module)}
        scopes = (simulation.scopes[key] for key in simulation.index.entries)
        served = {(names[scope.module], scope.method) for scope in scopes if scope.name in holders}
        with ExitStack() as undo:
            for name, method in {self.callee, *served}:
                module = model.get_submodule(name)
                original = getattr(module, method)
                serve = functools.partial(self._call, model, (name, method), original)
                undo.enter_context(overriding(module, **{method: functools.wraps(original, updated=())(serve)}))
            yield

    def compare_whole(self, agreement: Agreement) -> dict[str, Any]:
        """Compares what takes several calls of the file with the simulation. Returns entries for the report."""
        return {}

    def _file_for(self, callee: tuple[str, str], example: Example) -> OpenFile:
        files = self.files.setdefault(callee, [])
        for file in files:
            try:
                file.runtime.inputs(example) if file.format.fixes_sizes else file.runtime.signature.feeds(example)
            except ExportError:
                continue
            return file
        if self.shipped.format.fixes_sizes and len(files) > _MOST_SIZES:
            raise ExportError(
                f"A {self.shipped.format.suffix} file has fixed sizes, {self.shipped.runtime.shapes}, and the "
                f"evaluation calls the model with more than {_MOST_SIZES} others. "
                "Pad or resize its inputs to the example's."
            )
        part = part_of(self.replica.get_submodule(callee[0]), callee[1])
        path = self.folder / f"part_{sum(map(len, self.files.values()))}{self.shipped.format.suffix}"
        files.append(write_candidate(part, self.shipped.simulation, example, path).file)
        self.used_other_files = True
        return files[-1]

    def _run(self, callee: tuple[str, str], example: Example) -> Any:
        is_detector = callee == self.callee and self.shipped.runtime.image_by_image
        if is_detector and (calls := detections.calls_by_image(example)):
            return [self._run(callee, call)[0] for call in calls]
        file = self._file_for(callee, example)
        file.switch_to(self.shipped.runtime_name)
        if file is self.shipped and self.first_call is None:
            self.first_call = example.placed_like(file.network)
        seen = self.samples[file]
        self.samples[file] += 1 if is_detector else batch_size(example)
        if seen >= self.compared_samples:
            return example(file.runtime)
        return file.compare(self.agreement, example, "" if file is self.shipped else file.path.name)

    def _call(
        self, model: nn.Module, callee: tuple[str, str], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._busy:
            return original(*args, **kwargs)
        self._busy = True
        try:
            if self.failure is None:
                try:
                    result = self._run(callee, map_tensors(Tensor.cpu, Example(args, kwargs)))
                except ExportError as error:
                    self.failure = error
                else:
                    return result if model is self.replica else Example((result,), {}).placed_like(model).args[0]
            return original(*args, **kwargs)
        finally:
            self._busy = False
