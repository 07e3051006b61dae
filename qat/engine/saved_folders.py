"""The quantization state in the folders that `save_pretrained` and the Hugging Face Trainer write.

A whole model's state dict holds it, as any other does. PEFT saves only its adapters, so there it gets its own file.
"""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat.engine import stored_state
from qat.engine.simulation.simulation import Simulation, simulation_of
from qat.support.errors import CheckpointError, ConfigError, first_line
from qat.support.files import replacing
from qat.support.quiet import quietly

BESIDE_ADAPTERS = "quantization.safetensors"
#: In that file: the digest of the adapters that were saved with it.
_ADAPTERS = "adapters"


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None)) and hasattr(model, "load_adapter")


def stored_in(folder: Path) -> dict[str, Tensor]:
    """The quantization state, which is empty if the folder holds a float model."""
    import safetensors

    own = folder / BESIDE_ADAPTERS
    stored: dict[str, Tensor] = {}
    for path in [own] if own.is_file() else sorted(folder.glob("model*.safetensors")):
        try:
            with safetensors.safe_open(path, "pt") as file:
                ours = (key for key in file.keys() if key.startswith(stored_state.PREFIX))  # noqa: SIM118
                stored |= {key.removeprefix(stored_state.PREFIX): file.get_tensor(key) for key in ours}
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path} is damaged ({first_line(error)}). Copy it again.") from error
    if _ADAPTERS in stored and not torch.equal(stored.pop(_ADAPTERS), _digest_of_adapters(folder)):
        raise CheckpointError(
            f"{own} is from other adapters, which were saved over later. Delete it, and calibrate anew."
        )
    return stored


def _digest_of_adapters(folder: Path) -> Tensor:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("adapter_model.*")):
        digest.update(path.read_bytes())
    return torch.frombuffer(bytearray(digest.digest()), dtype=torch.uint8)


def _save(model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    from safetensors.torch import save_file

    result = type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if kwargs.get("is_main_process", True):
        stored = {**stored_state.save(simulation_of(model)), _ADAPTERS: _digest_of_adapters(Path(save_directory))}
        with replacing(Path(save_directory, BESIDE_ADAPTERS)) as scratch:
            save_file({stored_state.PREFIX + key: value.cpu() for key, value in stored.items()}, scratch)
    return result


def _load(model: Any, source: Any = None, adapter_name: str | None = None, *args: Any, **kwargs: Any) -> Any:
    """The ranges are those of the active adapters, so an adapter that is only added leaves them alone."""
    source = source or kwargs.pop("model_id", None) or kwargs.pop("peft_model_id", None)
    stored = stored_in(Path(source)) if source and Path(source, BESIDE_ADAPTERS).is_file() else {}
    result = type(model).load_adapter(model, source, adapter_name, *args, **kwargs)
    if stored and (adapter_name or "default") in _active_adapters(model):
        stored_state.load(simulation_of(model), stored)
    return result


def _active_adapters(model: Any) -> list[str]:
    """PEFT has a property, and transformers a method."""
    return model.active_adapters() if callable(model.active_adapters) else model.active_adapters


def _refuse_merging(*args: Any, **kwargs: Any) -> None:
    raise ConfigError(
        "The adapters run merged already, and qat.export ships them so. To merge them, qat.unprepare first."
    )


class _BesideAdapters:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        vars(model).update(
            save_pretrained=functools.partial(_save, model), load_adapter=functools.partial(_load, model)
        )
        vars(model).update(merge_and_unload=_refuse_merging)

    def remove(self) -> None:
        for name in ("save_pretrained", "load_adapter", "merge_and_unload"):
            del vars(self.model)[name]


def keep_beside_adapters(simulation: Simulation) -> None:
    """Makes a PEFT model's `save_pretrained` and `load_adapter` include the quantization state."""
    if has_adapters(simulation.root):
        simulation.remove_on_detach(_BesideAdapters(simulation.root))


def require_like(model: nn.Module, folder: Path) -> None:
    holds_adapters = (folder / "adapter_config.json").is_file()
    if holds_adapters != has_adapters(model) or not hasattr(model, "from_pretrained"):
        wanted = "PeftModel.from_pretrained(base, folder)" if holds_adapters else "its class's from_pretrained(folder)"
        raise CheckpointError(f"{folder} is not from a model like this {type(model).__name__}. Build it with {wanted}.")


def load_weights(model: Any, folder: Path) -> None:
    """Loads the folder's weights, or its adapters, into a float model. The libraries know how they name them."""
    try:
        if has_adapters(model):
            from peft import load_peft_weights, set_peft_model_state_dict

            weights = load_peft_weights(str(folder), "cpu")
            misfits = set_peft_model_state_dict(model, weights, _active_adapters(model)[0]).unexpected_keys
        else:
            with quietly():
                saved, found = type(model).from_pretrained(folder, config=model.config, output_loading_info=True)
            extra = (key for key in found["unexpected_keys"] if stored_state.PREFIX not in key)
            if not (misfits := [*found["missing_keys"], *extra]):
                model.load_state_dict(saved.state_dict())
    except (OSError, RuntimeError, ValueError) as error:
        misfits = [first_line(error)]
    if misfits:
        raise CheckpointError(f"{folder} is from another model, or damaged ({misfits[0]}). Build the one it is from.")
