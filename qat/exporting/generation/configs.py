"""What a file stores so that transformers' own loop can run it: the model's class and its two configs."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from qat.support.errors import ExportError, first_line
from qat.support.quiet import quietly

#: In a config beside a file: the name of that file. Only its next export may replace the config.
_WRITTEN_FOR = "exported_by_qat_for"
#: These, and each key with `implementation` in it, can name code to fetch or run. Others hold a path of the machine.
_LEFT_OUT = {"auto_map", "custom_pipelines", "kernel_config", "use_kernels", "quantization_config", "_name_or_path"}


def _harmless(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_harmless, value)) if isinstance(value, list) else value
    return {key: _harmless(item) for key, item in value.items() if key not in _LEFT_OUT and "implementation" not in key}


def _library_class(name: str) -> Any:
    found: Any = getattr(transformers, name, None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model and found.can_generate() else None


def stored_configs(model: Any) -> dict[str, Any]:
    kinds = (kind for kind in type(model).__mro__ if _library_class(kind.__name__) is kind)
    if (kind := next(kinds, None)) is None:
        raise ExportError(
            f"generate=True is for transformers' own classes, and {type(model).__name__} is none. "
            "Export a module that takes the cache's tensors and returns the new ones."
        )
    config, generating = (json.loads(each.to_json_string()) for each in (model.config, model.generation_config))
    config |= {"architectures": [kind.__name__], "use_cache": True, "dtype": "float32"}
    return _harmless({"config": config, "generation_config": {**generating, "use_cache": True}})


def weightless_model(stored: dict[str, Any]) -> Any:
    """The model's own class with empty weights, for what its `generate` does besides calling it."""
    stored = _harmless(stored)
    name = str(stored["config"]["architectures"][0])
    if (kind := _library_class(name)) is None:
        raise ExportError(f"transformers {transformers.__version__} has no {name!r} that generates. Upgrade it.")
    try:
        with torch.device("meta"), quietly():
            model = kind(kind.config_class.from_dict(stored["config"]))
            model.generation_config = transformers.GenerationConfig.from_dict(stored["generation_config"])
    except (ValueError, TypeError, KeyError) as error:
        raise ExportError(f"transformers refuses the file's config ({first_line(error)}). Export it again.") from error
    for module in model.modules():  # The loop makes its tensors where the weights are.
        for name, _ in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.empty(0), requires_grad=False))
    return model.eval()


def write_beside(stored: dict[str, Any], scratch: Path, path: Path) -> list[str]:
    """Writes the configs into `scratch`, for other clients. Returns the names of those beside `path` that must stay."""
    kept, mark = [], {_WRITTEN_FOR: path.name}
    for name, settings in stored.items():
        existing = path.with_name(f"{name}.json")
        if existing.exists() and json.dumps(mark).strip("{}").encode() not in existing.read_bytes():
            kept.append(existing.name)
        else:
            (scratch / existing.name).write_text(json.dumps(settings | mark, indent=2) + "\n", "utf-8")
    return kept
