"""Example inputs, in the forms that users give them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from qat.support.errors import ConfigError
from qat.support.pytree import closed, map_tensors, opened, tensors_in


class Example(NamedTuple):
    """The arguments of one call of a model. `example(model)` makes that call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def placed_like(self, model: nn.Module) -> "Example":
        """A copy on the model's device and in its float dtype. It is a copy because models change inputs in place.

        A float64 input keeps its type: a model may need the digits, as when it centres timestamps.
        """
        weight = _first_weight(model)
        # Inputs that are partly on a GPU were placed on purpose: the lengths of packed sequences stay on the CPU.
        placed_already = not weight.is_cpu and any(tensor.device == weight.device for tensor in tensors_in(self))

        def place(tensor: Tensor) -> Tensor:
            dtype = weight.dtype if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor.dtype
            return tensor.detach().to(tensor.device if placed_already else weight.device, dtype, copy=True)

        placed = closed(map_tensors(place, opened(self)))
        return map_tensors(lambda packed: packed._replace(batch_sizes=packed.batch_sizes.cpu()), placed, PackedSequence)

    def for_fp32_copy_of(self, model: nn.Module) -> "Example":
        """A float64 model is exported in fp32, and so are its inputs."""
        if _first_weight(model).dtype != torch.float64:
            return self
        return closed(map_tensors(lambda x: x.float() if x.is_floating_point() else x, opened(self)))


def _first_weight(model: nn.Module) -> Tensor:
    return next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))


def batch_size(example: Example) -> int:
    """The size of dimension 0 of the first tensor, or 1 if there is none."""
    tensors = tensors_in(example)
    return tensors[0].shape[0] if tensors and tensors[0].dim() else 1


def as_example(inputs: Any, kwargs: Mapping[str, Any] | None = None) -> Example:
    """A tuple or list holds the arguments, a mapping the keywords; anything else is the one argument."""
    if isinstance(inputs, Example):
        return inputs
    if isinstance(inputs, Mapping):
        return Example((), {**inputs, **(kwargs or {})})
    several = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
    args: tuple[Any, ...]
    if inputs is None:
        args = ()
    elif several:
        args = tuple(inputs)
    else:
        args = (inputs,)
    return Example(args, dict(kwargs or {}))


def as_examples(inputs: Any, kwargs: Any = None) -> list[Example]:
    """One example, or one for each entry of a list of tuples or of mappings."""
    several = isinstance(inputs, list) and all(isinstance(entry, tuple | Mapping) for entry in inputs)
    all_inputs = inputs if several else [inputs]
    all_kwargs = kwargs if isinstance(kwargs, list) else [kwargs] * len(all_inputs)
    if len(all_inputs) == 1:
        all_inputs = all_inputs * len(all_kwargs)
    if len(all_inputs) != len(all_kwargs):
        raise ConfigError(
            f"There are {len(all_inputs)} example_inputs but {len(all_kwargs)} example_kwargs. "
            "Give one of each per example."
        )
    examples = [as_example(*pair) for pair in zip(all_inputs, all_kwargs, strict=True)]
    if not examples or not all(example.args or example.kwargs for example in examples):
        raise ConfigError("An example input is needed. Pass example_inputs=(x,) or example_kwargs={...}.")
    return examples
