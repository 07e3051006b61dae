"""A network as a function from flat tensors to flat tensors, which is what a file is."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.exporting.interface.boundary import as_in_file, as_in_model
from qat.exporting.interface.signature import Signature, by_name, constants_in, flat, kind_of, left_out, parameters_of
from qat.support.errors import ExportError
from qat.support.examples import Example
from qat.support.pytree import Opened, named_tensors, tensors_in
from qat.support.torch_private import version_of


class Called(NamedTuple):
    """One call of a network. Everything in it is `as_in_file`."""

    result: Any
    #: The arguments by name, before and after the call.
    before: dict[str, Any]
    after: dict[str, Any]
    #: The names of the inputs that the call changed in place.
    overwritten: set[str]

    def outputs(self, written: dict[str, tuple[int, bool]]) -> list[Tensor]:
        """The file's outputs: the result's tensors, and then the new values of the inputs that are not among them."""
        tensors, after = tensors_in(self.result), flat(self.after)
        return tensors + [after[name] for name, (index, _) in written.items() if index >= len(tensors)]


def call(network: nn.Module, example: Example) -> Called:
    """`example` is `as_in_file`. The network may change its tensors."""
    arguments, parameters = as_in_model(example), parameters_of(network.forward)
    before = by_name(parameters, as_in_file(arguments))
    versions = {name: version_of(x) for name, x in flat(before).items()}
    result = as_in_file(arguments(network))
    overwritten = {name for name, x in flat(before).items() if version_of(x) != versions[name]}
    return Called(result, before, by_name(parameters, as_in_file(arguments)), overwritten)


def _written(called: Called) -> dict[str, tuple[int, bool]]:
    """The inputs that carry state, such as a cache: those that the model changes.

    The first argument is the data, which models normalise in place and add results to. A plain object never is.
    """
    results, written, extra = tensors_in(called.result), {}, 0
    for position, (argument, value) in enumerate(called.before.items()):
        if position == 0 and not isinstance(value, Opened):
            continue
        before, after = {argument: value}, {argument: called.after[argument]}
        old, new = flat(before), flat(after)
        if new.keys() - old.keys() or constants_in(after).items() - constants_in(before).items():
            raise ExportError(
                f"The model adds to its argument {argument!r}, or changes a Python value in it, which a file cannot "
                "do. Leave it out of the example, or give one that holds all its state in tensors already."
            )
        for name, tensor in new.items():
            in_place = tensor is old[name]
            if name in called.overwritten if in_place else not torch.equal(tensor, old[name]):
                index = next((i for i, result in enumerate(results) if result is tensor), len(results) + extra)
                written[name], extra = (index, in_place), extra + (index >= len(results))
    return written


def signature_of(network: nn.Module, called: Called) -> Signature:
    """The signature, so far without the layout and what only the graph shows."""
    inputs, results, written = flat(called.before), flat(called.result, "output"), _written(called)
    if not inputs or not results:
        raise ExportError(
            "The model must take and return tensors, alone or in tuples, lists, dicts and other objects. "
            f"It returned {type(called.result).__name__}."
        )
    extra = [name for name, (index, _) in written.items() if index >= len(results)]
    declared = inspect.signature(network.forward).parameters.values()
    given_defaults = as_in_file({p.name: p.default for p in declared if p.default is not p.empty})
    defaults = constants_in({name: value for name, value in given_defaults.items() if not any(named_tensors(value))})
    return Signature(
        parameters_of(network.forward),
        list(inputs),
        constants={**left_out(defaults, called.before), **constants_in(called.before)},
        outputs=[f"{name}_out" if name in inputs else name for name in (*results, *extra)],
        layout={},
        defaults=defaults,
        written=written,
        kinds={name: kind_of(x) for name, x in inputs.items()},
        doubles=[name for name, x in inputs.items() if x.dtype == torch.float64],
    )
