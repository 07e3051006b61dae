"""Makes a model's own evaluation code run on the exported file."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn

from qat.config.names import lineage
from qat.engine.examples import Example, batch_size
from qat.errors import ExportError
from qat.export.agreement import Agreement
from qat.export.candidate import Candidate

#: The simulation runs beside the runtime for this many samples.
COMPARED_SAMPLES = 256


class _Method(nn.Module):
    def __init__(self, module: nn.Module, method: str) -> None:
        super().__init__()
        self.module, self.method = module, method

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.module, self.method)(*args, **kwargs)


class Serving:
    """Code that calls a part of the network, or passes other arguments, gets that call exported as well."""

    def __init__(self, shipped: Candidate, folder: Path) -> None:
        self.simulation, self.shipped, self.folder = shipped.simulation, shipped, folder
        self.candidates = [shipped]
        self.samples: dict[Candidate, int] = {}
        self.busy = False

    @contextmanager
    def installed(self, agreement: Agreement) -> Iterator[None]:
        """In the runtime that the shipped file is open in."""
        self.agreement, self.samples = agreement, {}
        holders = {name for module in self.simulation.quantized_modules for name in lineage(module)}
        scopes = [self.simulation.scopes[key] for key in self.simulation.index.entries]
        served = {(scope.module, scope.method) for scope in scopes if scope.name in holders}
        with ExitStack() as undo:
            for module, method in {(self.shipped.network, "forward"), *served}:
                original = getattr(module, method)
                serve = functools.partial(
                    self._call, module if method == "forward" else _Method(module, method), original
                )
                undo.enter_context(mock.patch.object(module, method, functools.wraps(original, updated=())(serve)))
            yield

    @property
    def used_other_files(self) -> bool:
        return len(self.candidates) > 1

    def _candidate(self, module: nn.Module, example: Example) -> Candidate:
        for candidate in (c for c in self.candidates if c.network is module):
            try:
                candidate.captured.signature.feeds(example)
            except ExportError:
                continue
            return candidate
        path = self.folder / f"part_{len(self.candidates)}{self.shipped.format.suffix}"
        self.candidates.append(Candidate(module, self.simulation, example, path))
        return self.candidates[-1]

    def _call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.busy:
            return forward(*args, **kwargs)
        self.busy = True
        try:
            example = Example(args, kwargs)
            candidate = self._candidate(module, example)
            candidate.switch_to(self.shipped.runtime_name)
            seen = self.samples.get(candidate, 0)
            self.samples[candidate] = seen + batch_size(example)
            if seen >= COMPARED_SAMPLES:
                return example(candidate.runtime)
            return candidate.compare(self.agreement, example, "" if candidate is self.shipped else candidate.path.name)
        finally:
            self.busy = False
