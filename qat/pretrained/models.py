"""Loads a pretrained model by name or from a folder, with its own head. Code that comes with a model is never run."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qat.support.errors import ConfigError, first_line, require_one_of
from qat.support.quiet import quietly
from qat.tasks.huggingface import load_config, with_generation_config
from qat.tasks.libraries import loading_failed, optional_library

#: The attribute in which a torchvision model gets its preprocessing.
TRANSFORMS = "pretrained_transforms"


def from_timm(name: str, pretrained: bool = True, options: dict[str, Any] | None = None) -> nn.Module:
    timm = optional_library("timm")
    if Path(name).is_dir():
        name = f"local-dir:{name}"
    elif ":" not in name:
        name = name.removeprefix("timm/")
        require_one_of("model.name", name.partition(".")[0], timm.list_models())
    try:
        return timm.create_model(name, pretrained=pretrained, **(options or {}))
    except (TypeError, ValueError, AssertionError, KeyError) as error:
        raise ConfigError(f"{name!r} cannot be built ({first_line(error)}). Check model.options.") from error
    except (OSError, RuntimeError) as error:
        raise loading_failed(name, error) from error


def from_torchvision(name: str, pretrained: bool = True, options: dict[str, Any] | None = None) -> nn.Module:
    import torchvision
    from torchvision.models import detection, segmentation

    homes = (torchvision.models, detection, segmentation)
    require_one_of("model.name", name, (each for home in homes for each in torchvision.models.list_models(home)))
    weights = torchvision.models.get_model_weights(name).DEFAULT
    has_backbone = name not in torchvision.models.list_models(torchvision.models)
    settings = {"weights": weights if pretrained else None, **({"weights_backbone": None} if has_backbone else {})}
    if name in ("googlenet", "inception_v3") and not pretrained:
        settings |= {"transform_input": True, "init_weights": False}  # As with the weights that others start from.
    try:
        model = torchvision.models.get_model(name, **settings | (options or {}))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name!r} cannot be built ({first_line(error)}). Check model.options.") from error
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise loading_failed(name, error) from error
    vars(model)[TRANSFORMS] = weights.transforms()
    return model


def from_huggingface(name: str, pretrained: bool = True) -> nn.Module:
    """As the class that it was saved from."""
    library, config = optional_library("transformers"), load_config(name)
    kind = getattr(library, (config.architectures or ["AutoModel"])[0], None)
    if kind is not library.AutoModel and not (isinstance(kind, type) and issubclass(kind, library.PreTrainedModel)):
        raise ConfigError(
            f"{name!r} is a {config.architectures[0]}, which is no class of transformers. Load it yourself, and pass "
            "it to qat.quantize or name your function in model._target_."
        )
    try:
        with quietly():
            if not pretrained:
                return with_generation_config(getattr(kind, "from_config", kind)(config), name)
            settings = {"dtype": torch.float32, "trust_remote_code": False, "use_kernels": False}
            model, loading = kind.from_pretrained(name, config=config, output_loading_info=True, **settings)
    except (OSError, ValueError, RuntimeError) as error:
        raise loading_failed(name, error) from error
    if missing := sorted(loading["missing_keys"]):
        raise ConfigError(f"{name!r} has no weights for {missing[0]}, which would stay random. Load it yourself.")
    return model


def by_name(name: str) -> nn.Module:
    """`timm/NAME`, `torchvision/NAME`, or else a Hugging Face model or folder."""
    config = Path(name, "config.json")
    if name.startswith("timm/") or (config.is_file() and b'"pretrained_cfg"' in config.read_bytes()):
        return from_timm(name)
    if name.startswith("torchvision/") and not config.is_file():
        return from_torchvision(name.removeprefix("torchvision/"))
    if "/" not in name and not config.is_file():
        raise ConfigError(f"Whose model is {name!r}? Write timm/{name}, torchvision/{name} or OWNER/{name}.")
    return from_huggingface(name)
