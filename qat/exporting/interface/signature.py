"""How the model's arguments and results map to the file's flat inputs and outputs. Stored in the file."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from qat.exporting.interface.boundary import Complex, as_constant, as_in_file
from qat.exporting.interface.conditions import Expression, evaluate
from qat.exporting.interface.packed_sequences import Padded
from qat.support.errors import ExportError
from qat.support.examples import Example
from qat.support.pytree import PLAIN, Opened, assign, attributes, leaves, map_tensors, members, named_tensors

Path = tuple[Any, ...]


class Record(dict[str, Any]):
    """A dict whose items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def parameters_of(forward: Callable[..., Any]) -> list[str]:
    declared = inspect.signature(forward).parameters.values()
    return [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def by_name(parameters: list[str], example: Example) -> dict[str, Any]:
    names = [*parameters, *(f"input_{i}" for i in range(len(parameters), len(example.args)))]
    return {**dict(zip(names, example.args, strict=False)), **example.kwargs}


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


def flat(value: Any, stem: str = "") -> dict[str, Tensor]:
    """The tensors of a structure, by the names that they have in a file."""

    def name(path: Path) -> str:
        named = bool(path) and isinstance(path[0], str)
        return _dotted(path if named else (stem, *path))

    fields_named = map_tensors(lambda each: each.pairs, map_tensors(Padded._asdict, value, Padded), Complex)
    return {name(path): tensor for path, tensor in named_tensors(fields_named)}


def constants_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """Everything that is not a tensor, by its dotted path."""
    return {_dotted(path): as_constant(leaf) for path, leaf in leaves(arguments) if not isinstance(leaf, Tensor)}


def layout_of(value: Any, sizes: Mapping[Path, Expression], path: Path = ()) -> dict[str, Any]:
    """How to rebuild a result. `sizes` has the numbers in it that follow from the inputs' sizes, by path."""
    if isinstance(value, Tensor):
        return {"kind": "tensor"}
    if path in sizes:
        return {"kind": "size", "value": sizes[path]}
    items = members(value)
    if items is None:
        return {"kind": "constant", "value": value if isinstance(value, PLAIN) else as_constant(value)}
    keys = getattr(value, "_fields", None) or [k if isinstance(k, PLAIN) else str(k) for k in items]
    kind = next((k.__name__ for k in (tuple, list) if isinstance(value, k)), "dict")
    origin = [type(value).__module__, type(value).__qualname__]
    layouts = [layout_of(item, sizes, (*path, key)) for key, item in items.items()]
    return {"kind": kind, "class": origin, "keys": list(keys), "items": layouts}


def _loaded_class(module: str, name: str) -> Any:
    """Looks only at what the program has imported already: the file never chooses code to run."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _rebuild(layout: dict[str, Any], tensors: Iterator[Tensor], sizes: Mapping[str, int]) -> Any:
    if layout["kind"] == "size":
        return evaluate(layout["value"], sizes)
    if layout["kind"] in ("tensor", "constant"):
        return next(tensors) if layout["kind"] == "tensor" else layout["value"]
    values = [_rebuild(item, tensors, sizes) for item in layout["items"]]
    items, kind = dict(zip(layout["keys"], values, strict=True)), _loaded_class(*layout["class"])
    if layout["kind"] == "list":
        return values
    if layout["kind"] == "tuple":
        return tuple.__new__(kind if hasattr(kind, "_fields") else tuple, values)
    if kind is Opened:
        return SimpleNamespace(**items)  # Its own class could run code, and may need a constructor.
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
    #: The values that arguments take when a call leaves them out. Files of format version 1 have none.
    defaults: dict[str, Any] | None = None
    #: For each input that the model changes: the index of the output with its new value, and whether that is in place.
    written: dict[str, tuple[int, bool]] = dataclasses.field(default_factory=dict)
    #: Each input's `kind_of`. A model may branch on it.
    kinds: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The inputs that are float64.
    doubles: Sequence[str] = ()
    #: The inputs that the model computes with before it casts them, so that casting them first would lose digits.
    cast_late: Sequence[str] = ()
    #: The inputs in which a NaN reaches a quantizer, which would turn it into a number.
    without_nan: Sequence[str] = ()

    def __post_init__(self) -> None:
        # With this, `feeds` can tell the usual call at a glance.
        object.__setattr__(self, "_needs_constants", self._differing(dict.fromkeys(self.inputs)) is not None)

    def _differing(self, arguments: dict[str, Any]) -> tuple[str, Any] | None:
        """The first argument whose value in this call is not the one that the file was exported for."""
        given = constants_in(arguments)
        if self.defaults is None:
            plain = (_dotted(path) for path, leaf in leaves(arguments) if isinstance(leaf, PLAIN))
            return next(((name, given[name]) for name in plain if given[name] != self.constants.get(name)), None)
        values = {**left_out(self.defaults, arguments), **given}
        names = (name for name in {**values, **self.constants} if values.get(name) != self.constants.get(name))
        return next(((name, values.get(name)) for name in names), None)

    def feeds(self, example: Example) -> Sequence[Tensor]:
        """The file's inputs for a call. Raises if the file would compute something else than the model."""
        count = len(example.args)
        usual = not example.kwargs and count == len(self.inputs) and self.inputs == self.parameters[:count]
        if usual and not vars(self)["_needs_constants"] and all(map(_is_real_tensor, example.args)):
            return example.args  # The checks below would take as long as a small model does.
        arguments = by_name(self.parameters, as_in_file(example))
        tensors = flat(arguments)
        if tensors.keys() != set(self.inputs):
            raise ExportError(
                f"The file takes the tensors {self.inputs}, and this call has {list(tensors)}. "
                "Pass torch tensors, or export it with an example that has the inputs you need."
            )
        if (differing := self._differing(arguments)) is not None:
            name, value = differing
            raise ExportError(
                f"The file was exported for {name}={self.constants.get(name)!r}, not {value!r}. "
                "Pass that value, or export it with an example that has yours."
            )
        return [tensors[name] for name in self.inputs]

    def result(self, tensors: Sequence[Tensor], sizes: Mapping[str, int]) -> Any:
        return _rebuild(self.layout, iter(tensors), sizes)

    def write_back(self, example: Example, outputs: Sequence[Tensor]) -> None:
        """Changes the call's arguments as the model would have."""
        arguments = by_name(self.parameters, example)
        for path, tensor in named_tensors(as_in_file(arguments)):
            if (written := self.written.get(_dotted(path))) is None:
                continue
            index, in_place = written
            if in_place:
                tensor.detach().copy_(outputs[index])
                continue
            holder = arguments
            for key in path[:-1]:
                holder = (members(holder) or attributes(holder))[key]
            assign(holder, path[-1], outputs[index])


def kind_of(x: Tensor) -> str:
    return "float" if x.is_floating_point() else {torch.bool: "bool", torch.uint8: "uint8"}.get(x.dtype, "integer")


def _is_real_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_complex()


def left_out(defaults: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The defaults of the parameters that a call does not give."""
    return {name: value for name, value in defaults.items() if name.partition(".")[0] not in arguments}
