"""Reads checkpoints without running code from them, and rebuilds a prepared model from one."""

import argparse
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat.config.names import covers
from qat.engine import saved_folders, stored_state
from qat.engine.intercept.scope import helper_methods, scope_key
from qat.engine.ops.table import op_names
from qat.engine.planning.plan import Plan
from qat.engine.prepare import attach
from qat.engine.simulation.simulation import simulations_in
from qat.support.errors import CheckpointError, first_line
from qat.support.torch_private import module_versions, with_module_versions

#: Where a Lightning checkpoint keeps the simulation, so that its `state_dict` fits the unprepared module.
KEY = "qat"

#: Plain holders of data that often sit among a module's hyperparameters.
_HARMLESS: list[Any] = [type(Path()), argparse.Namespace]


def require_intact(path: str | os.PathLike[str]) -> None:
    """Raises if the file fails its CRC check. torch stores a CRC with each tensor, but never checks it."""
    if not zipfile.is_zipfile(path):
        return  # torch's old format has none, and torch itself refuses a truncated archive.
    try:
        with zipfile.ZipFile(path) as archive:
            # torch can be told to write no CRCs, and they are then all 0.
            damaged = archive.testzip() if any(entry.CRC for entry in archive.infolist()) else None
    except (zipfile.BadZipFile, OSError, EOFError, NotImplementedError) as error:
        damaged = first_line(error)
    if damaged is not None:
        raise CheckpointError(f"{path} is damaged: it fails its CRC ({damaged}). Copy it again, or use an earlier one.")


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Loads tensors and plain data onto the CPU, and never runs code from the file."""
    if not Path(path).is_file():
        raise CheckpointError(f"There is no checkpoint file at {path}.")
    require_intact(path)
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is not a checkpoint of tensors and plain data, and opening anything else could run code. "
            "Save a state dict, and keep objects out of the module's hyperparameters."
        ) from error
    except Exception as error:  # torch raises many kinds, depending on where the file breaks off.
        raise CheckpointError(
            f"{path} is truncated or damaged ({first_line(error)}). Copy it again, or use an earlier one."
        ) from error
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f"{path} holds a {type(checkpoint).__name__}, not a checkpoint or state dict.")
    return checkpoint


def split(checkpoint: Mapping[str, Any]) -> tuple[dict[str, Tensor], str, dict[str, Tensor]]:
    """Splits a checkpoint into (the weights, the name of the prepared module, the quantization state if any)."""
    weights = _under(checkpoint.get("state_dict", checkpoint), "")
    if KEY in checkpoint:
        return weights, checkpoint[KEY]["module"], checkpoint[KEY]["state"]
    marker = stored_state.PREFIX + "plan"
    prefix = next((key.removesuffix(marker) for key in weights if str(key).endswith(marker)), "")
    return weights, prefix.rstrip("."), stored_state.take(weights, prefix)


def _under(weights: Mapping[str, Tensor], module: str) -> dict[str, Tensor]:
    """The entries of one submodule, with the versions that its modules were saved in."""
    prefix = f"{module}." if module else ""
    entries = {str(key).removeprefix(prefix): value for key, value in weights.items() if str(key).startswith(prefix)}
    versions = {name[len(prefix) :]: each for name, each in module_versions(weights).items() if covers(module, name)}
    return with_module_versions(entries, versions)


def load_into(model: nn.Module, weights: Mapping[str, Tensor], strict: bool = True) -> None:
    """Like `load_state_dict`. Weights that were saved without their modules' versions are taken to be current."""
    versions = {**module_versions(model.state_dict()), **module_versions(weights)}
    model.load_state_dict(with_module_versions(weights, versions), strict=strict)


def _own_weights(model: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in model.state_dict().items() if stored_state.PREFIX not in key}


def require_fit(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Raises if the keys or shapes differ from the model's. torch would load what fits before it complains."""
    own = _own_weights(model)
    reshaped = [
        key
        for key, tensor in own.items()
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
        if key in weights and getattr(weights[key], "shape", None) != tensor.shape
    ]
    problems = {
        "lacks": [key for key in own if key not in weights],
        "has extra": [key for key in weights if key not in own],
        "has other shapes for": reshaped,
    }
    if found := [f"{kind} {', '.join(keys[:3])}" for kind, keys in problems.items() if keys]:
        raise CheckpointError(
            f"The checkpoint is from another model: it {'; it '.join(found)}. Build the model that it is from, "
            "and call its setup first if it builds layers there."
        )


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> str:
    """Loads the weights of `model`, which a wrapper may have saved under a prefix. Returns the prefix."""
    own = _own_weights(model)
    first = next(iter(own), "")
    prefixes = [key.removesuffix(first).rstrip(".") for key in weights if f".{key}".endswith(f".{first}")]
    fitting = [prefix for prefix in prefixes if _under(weights, prefix).keys() == own.keys()]
    if len(fitting) > 1:
        raise CheckpointError(f"The checkpoint holds several such models ({fitting}). Save the one you mean.")
    prefix = fitting[0] if fitting else ""
    require_fit(model, _under(weights, prefix))
    load_into(model, _under(weights, prefix))
    return prefix


def run_load_hook(model: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    """Calls a LightningModule's `on_load_checkpoint`, so that it gets back what it stored beside the weights."""
    if "pytorch-lightning_version" in checkpoint and (hook := getattr(model, "on_load_checkpoint", None)):
        hook(checkpoint)


def restore[Model: nn.Module](model: Model, checkpoint: str | os.PathLike[str] | Mapping[str, Any]) -> Model:
    """Rebuilds a quantized model from a checkpoint, with no need for the mapping or for example inputs.

    Args:
        model: A newly built float model: the module that was trained, or the prepared network inside it. It is prepared
            and loaded in place, and returned.
        checkpoint: A Lightning checkpoint or a prepared model's state dict, as a path or already loaded. Or a folder
            that `save_pretrained` or the Hugging Face Trainer wrote.

    Raises:
        QatError: If the checkpoint is damaged, too new, from another model, or holds no quantization.

    Example:
        >>> import qat, torch
        >>> trained = qat.prepare(torch.nn.Linear(8, 2), example_inputs=torch.randn(4, 8))
        >>> model = qat.restore(torch.nn.Linear(8, 2), trained.state_dict())
    """
    if not isinstance(checkpoint, Mapping) and Path(checkpoint).is_dir():
        return _restore_folder(model, Path(checkpoint))
    contents = checkpoint if isinstance(checkpoint, Mapping) else read_checkpoint(checkpoint)
    run_load_hook(model, contents)
    weights, module, stored = split(contents)
    if not stored:
        raise CheckpointError(
            "The checkpoint holds no quantization. Train on from it with `qat train init_from=FILE`, or load it with "
            "load_state_dict and call qat.prepare."
        )
    plan = stored_state.stored_plan(stored)
    is_network = _under(weights, module).keys() == _own_weights(model).keys()
    prefix = module if is_network else ""
    require_fit(model, _under(weights, prefix))
    root = model if is_network else model.get_submodule(module)
    _make_way(model, root, plan)
    load_into(model, _under(weights, prefix))
    stored_state.load(attach(root, plan), stored)
    return model


def _restore_folder[Model: nn.Module](model: Model, folder: Path) -> Model:
    if not (stored := saved_folders.stored_in(folder)):
        inside = sorted(each.name for each in folder.glob("checkpoint-*"))
        remedy = f"Name a checkpoint in it, such as {inside[-1]}" if inside else "Save the model while it is prepared"
        raise CheckpointError(f"{folder} holds no quantized model that save_pretrained wrote. {remedy}.")
    plan = stored_state.stored_plan(stored)
    saved_folders.require_like(model, folder)
    _make_way(model, model, plan)
    saved_folders.load_weights(model, folder)
    stored_state.load(attach(model, plan), stored)
    return model


def _make_way(model: nn.Module, root: nn.Module, plan: Plan) -> None:
    """Raises unless the plan fits `root`, and then takes any earlier simulation off the model."""
    modules = dict(root.named_modules())
    wholes = {call.module for call in plan.calls if call.whole}
    for call in plan.calls:
        if call.module not in modules or call.method not in ("forward", *helper_methods(modules[call.module])):
            missing = scope_key(call.module, call.method)
            raise CheckpointError(f"The checkpoint is from another model: this one has no {missing!r}.")
    unknown = {s.op for s in plan.sites if s.status == "int8" and s.module not in wholes} - op_names()
    if unknown:
        raise CheckpointError(f"The checkpoint quantizes {sorted(unknown)}. Call qat.register_op for them first.")
    for simulation in simulations_in(model).values():
        simulation.detach()
