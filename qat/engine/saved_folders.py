"""The quantization state in the folders that `save_pretrained` and the Hugging Face Trainer write.

A whole model's state dict holds it, as any other does. PEFT saves only its adapters, so there it gets its own file.
"""

import functools
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qat.engine import stored_state
from qat.engine.simulation.simulation import Simulation, simulation_of
from qat.support.errors import CheckpointError, first_line
from qat.support.files import replacing
from qat.support.quiet import quietly

BESIDE_ADAPTERS = "quantization.safetensors"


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
    return stored


def _save(model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    from safetensors.torch import save_file

    result = type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if kwargs.get("is_main_process", True):
        stored = stored_state.save(simulation_of(model))
        with replacing(Path(save_directory, BESIDE_ADAPTERS)) as scratch:
            save_file({stored_state.PREFIX + key: value.cpu() for key, value in stored.items()}, scratch)
    return result


def _load(model: Any, *args: Any, **kwargs: Any) -> Any:
    result = type(model).load_adapter(model, *args, **kwargs)
    source = args[0] if args else kwargs.get("model_id", kwargs.get("peft_model_id"))
    if source is not None and Path(source, BESIDE_ADAPTERS).is_file():
        stored_state.load(simulation_of(model), stored_in(Path(source)))
    return result


class _BesideAdapters:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        vars(model).update(
            save_pretrained=functools.partial(_save, model), load_adapter=functools.partial(_load, model)
        )

    def remove(self) -> None:
        del vars(self.model)["save_pretrained"], vars(self.model)["load_adapter"]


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
            misfits = set_peft_model_state_dict(model, weights, model.active_adapters[0]).unexpected_keys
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
