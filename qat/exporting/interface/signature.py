"""How the model's arguments and results map to the file's flat inputs and outputs. Stored in the file."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from qat.exporting.interface.packed_sequences import Padded, padded
from qat.support.errors import ExportError
from qat.support.examples import Example
from qat.support.pytree import PLAIN, map_tensors, members, named_tensors, plain_values


class Record(dict[str, Any]):
    """A dict whose items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _by_name(parameters: list[str], example: Example) -> dict[str, Any]:
    names = [*parameters, *(f"input_{i}" for i in range(len(parameters), len(example.args)))]
    return {**dict(zip(names, example.args, strict=False)), **example.kwargs}


def _flat(value: Any, stem: str = "") -> dict[str, Tensor]:
    def name(path: tuple[Any, ...]) -> str:
        named = bool(path) and isinstance(path[0], str)
        return ".".join(map(str, path if named else (stem, *path)))

    fields_named = map_tensors(Padded._asdict, value, Padded)
    return {name(path): tensor for path, tensor in named_tensors(fields_named)}


def _layout(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor):
        return {"kind": "tensor"}
    items = members(value)
    if items is None:
        return {"kind": "constant", "value": value if isinstance(value, PLAIN) else None}
    keys = getattr(value, "_fields", None) or [k if isinstance(k, PLAIN) else str(k) for k in items]
    kind = next((k.__name__ for k in (tuple, list) if isinstance(value, k)), "dict")
    origin = [type(value).__module__, type(value).__qualname__]
    return {"kind": kind, "class": origin, "keys": list(keys), "items": [_layout(v) for v in items.values()]}


def _loaded_class(module: str, name: str) -> Any:
    """Looks only at what the program has imported already: the file never chooses code to run."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _rebuild(layout: dict[str, Any], tensors: Iterator[Tensor]) -> Any:
    if layout["kind"] in ("tensor", "constant"):
        return next(tensors) if layout["kind"] == "tensor" else layout["value"]
    values = [_rebuild(item, tensors) for item in layout["items"]]
    items, kind = dict(zip(layout["keys"], values, strict=True)), _loaded_class(*layout["class"])
    if layout["kind"] == "list":
        return values
    if layout["kind"] == "tuple":
        return tuple.__new__(kind if hasattr(kind, "_fields") else tuple, values)
    if not dataclasses.is_dataclass(kind):
        return items if kind is dict else Record(items)
    # No constructor runs. Hugging Face's outputs are dicts as well as dataclasses.
    instance: Any = dict.__new__(kind) if issubclass(kind, dict) else object.__new__(kind)  # type: ignore[arg-type, type-var]
    for field in dataclasses.fields(instance):
        object.__setattr__(instance, field.name, items.get(field.name))
        if isinstance(instance, dict) and field.name in items:
            instance[field.name] = items[field.name]
    return instance


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names of a file's inputs and outputs, and how to rebuild the model's result from the outputs."""

    parameters: list[str]
    inputs: list[str]
    #: The arguments that are not tensors, at the values that the file was exported for.
    constants: dict[str, Any]
    outputs: list[str]
    layout: dict[str, Any]

    @classmethod
    def of(cls, forward: Callable[..., Any], example: Example, output: Any) -> "Signature":
        declared = inspect.signature(forward).parameters.values()
        parameters = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        arguments = _by_name(parameters, example)
        inputs = list(_flat(arguments))
        outputs = [f"{name}_out" if name in inputs else name for name in _flat(output, "output")]
        if not inputs or not outputs:
            raise ExportError(
                "The model must take and return tensors, alone or in tuples, lists, dicts and dataclasses. "
                f"It returned {type(output).__name__}."
            )
        constants = plain_values({**{p.name: p.default for p in declared}, **arguments})
        return cls(parameters, inputs, constants, outputs, _layout(output))

    def feeds(self, example: Example) -> Sequence[Tensor]:
        """The file's inputs for a call. Raises if the file would compute something else than the model."""
        usual = not example.kwargs and self.inputs == self.parameters[: len(example.args)]
        if usual and len(example.args) == len(self.inputs) and all(isinstance(x, Tensor) for x in example.args):
            return example.args  # The checks below would take as long as a small model does.
        arguments = _by_name(self.parameters, padded(example))
        tensors = _flat(arguments)
        if tensors.keys() != set(self.inputs):
            raise ExportError(
                f"The file takes the tensors {self.inputs}, and this call has {list(tensors)}. "
                "Pass torch tensors, or export it with an example that has the inputs you need."
            )
        for name, value in plain_values(arguments).items():
            if value != self.constants.get(name):
                raise ExportError(
                    f"The file was exported for {name}={self.constants.get(name)!r}, not {value!r}. "
                    "Export it with an example that has this value."
                )
        return [tensors[name] for name in self.inputs]

    def result(self, tensors: Sequence[Tensor]) -> Any:
        return _rebuild(self.layout, iter(tensors))
