"""Finds the network, which is the part of a LightningModule that is exported, and its example inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from qat.config.names import require_module
from qat.support.errors import ConfigError
from qat.support.examples import Example, as_examples
from qat.support.preserve import leaving_no_mark


def _has_forward(module: LightningModule) -> bool:
    return type(module).forward is not LightningModule.forward


def once_built(module: LightningModule, sharded: bool, action: Callable[[], None]) -> None:
    """Runs `action` when the module's layers exist, which is before the checkpoint, the optimizer and DDP.

    A callback's `setup` comes before the module's own `setup` and `configure_model`, which may build layers,
    and no callback hook follows those in time. Under FSDP2 `configure_model` shards, so we go before it.
    """
    shards_existing = sharded and next(module.parameters(), None) is not None
    hooks = ("setup",) if shards_existing else ("configure_model", "setup")
    name = next((hook for hook in hooks if is_overridden(hook, module)), None)
    if name is None:
        return action()
    hook = getattr(module, name)

    @functools.wraps(hook)
    def hook_then_action(*args: Any, **kwargs: Any) -> None:
        vars(module).pop(name, None)
        hook(*args, **kwargs)
        action()

    vars(module)[name] = hook_then_action


def choose_network(module: LightningModule, names: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """Returns the name of the submodule to prepare and export, and the names of its parts to quantize."""
    for name in names:
        require_module("The module to quantize", name, dict(module.named_modules()))
    if len(names) == 1:
        return names[0], ("",)
    if _has_forward(module):
        return "", tuple(names) or ("",)
    trained = [name for name, child in module.named_children() if any(p.requires_grad for p in child.parameters())]
    if names or len(trained) != 1:
        raise ConfigError(
            f"{type(module).__name__} has no forward, so it is not clear what to ship. Define forward, or "
            f"name one submodule, as in modules={(trained or ['model'])[0]!r}."
        )
    return trained[0], ("",)


def network_examples(module: LightningModule, network: str, inputs: Any, kwargs: Any) -> list[Example]:
    """Returns example calls of the network.

    `inputs` and `kwargs` are the network's own arguments. `example_input_array` holds those of the LightningModule, so
    a hook records what the network receives from them.
    """
    if inputs is not None or kwargs is not None:
        return as_examples(inputs, kwargs)
    array = module.example_input_array
    if array is None:
        raise ConfigError(
            "An example input is needed. Set the module's example_input_array, or pass example_inputs= "
            "to QuantizationAwareTraining."
        )
    examples = as_examples((array,) if isinstance(array, list) else array)  # To Lightning a list is one input.
    if not network or not _has_forward(module):
        return examples
    calls: list[Example] = []
    hook = module.get_submodule(network).register_forward_pre_hook(
        lambda submodule, args, kwargs: calls.append(Example(args, kwargs).placed_like(submodule)), with_kwargs=True
    )
    with hook, torch.no_grad(), leaving_no_mark(module):
        examples[0].placed_like(module)(module.eval())
    return calls or examples
