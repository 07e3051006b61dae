"""Runs the examples in eval and in train mode, as often as it takes to know the graph."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from qat.config.names import lineage
from qat.engine.intercept.mode import Walker
from qat.engine.intercept.places import place_of
from qat.engine.intercept.scope import following
from qat.engine.tracing.caches import SiteLog, differing_scopes
from qat.engine.tracing.graph import Graph
from qat.engine.tracing.tracer import Tracer
from qat.engine.tracing.unseen import SeeingBelow, mark_read_unseen
from qat.support.eager import eagerly
from qat.support.errors import ConfigError, QatError, first_line
from qat.support.examples import Example
from qat.support.gradients import differentiably
from qat.support.preserve import keeping_random_state, leaving_no_mark
from qat.support.pytree import closed, map_tensors, opened


class _Passes:
    def __init__(self, root: nn.Module, modules: dict[str, nn.Module], examples: Sequence[Example]) -> None:
        self.root, self.modules, self.examples = root, modules, examples
        self.takes_gradients = False
        #: The modules that stay in eval mode while their children train.
        self.traced_in_eval: list[str] = []

    def _call(self, example: Example) -> Any:
        if self.takes_gradients:
            return differentiably(lambda args, kwargs: self.root(*args, **kwargs), *example)
        return example(self.root)

    def run(self, walker: Walker, mode: str = "eval") -> list[Any]:
        """Returns copies of the outputs, so that nothing that the pass has made stays alive."""
        self.root.train(mode == "train")
        for name in self.traced_in_eval:
            self.modules[name].training = False
        try:
            with following(walker, self.modules), keeping_random_state(self.root):  # type: ignore[arg-type]
                outputs = [self._call(example.placed_like(self.root)) for example in self.examples]
        except QatError:
            raise
        except Exception as error:
            place = str(place_of(error))
            raise ConfigError(
                f"The model fails on the example in {mode} mode ({first_line(error)}){f': {place}' * bool(place)}. "
                "Give example inputs that it runs on, with the types that it takes."
            ) from error
        return closed(map_tensors(torch.clone, opened(outputs)))

    def warm_up(self, mode: str = "eval") -> tuple[SiteLog, list[Any]]:
        try:
            outputs = self.run(log := SiteLog(), mode)
        except ConfigError:
            if self.takes_gradients or not log.takes_gradients:
                raise
            self.takes_gradients = True
            return self.warm_up(mode)
        self.takes_gradients |= log.takes_gradients
        return log, outputs

    def find_what_trains(self) -> None:
        """A detector's train mode needs targets, which the example of the shipped model does not have.

        Each module that fails stays in eval mode, so that the train mode of all the others is still seen.
        """
        while True:
            try:
                self.warm_up("train")  # It may also take gradients in training only.
                return
            except ConfigError as error:
                failing = place_of(error).module
                around = [] if failing is None else [name for name in lineage(failing) if name in self.modules]
                if not (training := [name for name in around if name not in self.traced_in_eval]):
                    raise
                self.traced_in_eval.append(training[0])

    def traced(self, tracer: Tracer, mode: str, below: bool) -> None:
        tracer.in_eval = mode == "eval"
        with SeeingBelow(tracer) if below else nullcontext():
            self.run(tracer, mode)
        tracer.counts = False


def trace(root: nn.Module, modules: dict[str, nn.Module], examples: Sequence[Example]) -> Graph:
    """The graph of `modules`, which are submodules of `root`, over calls of `root` on the examples."""
    passes = _Passes(root, modules, examples)
    unfused = torch.jit.optimized_execution(False)
    with torch.inference_mode(False), torch.no_grad(), eagerly(), unfused, leaving_no_mark(root) as untouched:
        # Lazy modules and caches run ops the first time that they never run again.
        first_call, first_outputs = passes.warm_up()
        untouched.keep_new_layers()
        later_call, later_outputs = passes.warm_up()
        caching = differing_scopes(first_call, later_call)

        for below in (False, True):
            passes.traced(tracer := Tracer(root, caching, later_call.read), "eval", below)
            if not tracer.origins.unknowns:
                break
        tracer.note_kept_results()
        mark_read_unseen(tracer.graph, passes.run, (first_outputs, later_outputs))
        try:
            passes.traced(tracer, "train", below)
        except ConfigError:
            passes.find_what_trains()
            passes.traced(tracer, "train", below)
        tracer.note_kept_results()
        if caching:
            untouched.restore()
            passes.traced(tracer, "eval", below)  # The user's own first call will be like this one.
    tracer.graph.takes_gradients = later_call.takes_gradients
    tracer.graph.traced_in_eval = tuple(passes.traced_in_eval)
    return tracer.graph
