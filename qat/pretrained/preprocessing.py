"""A model's own preprocessing: from images, texts or sounds to a call of it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from qat.pretrained.models import TRANSFORMS
from qat.support.errors import ConfigError, first_line
from qat.support.examples import Example, as_example
from qat.support.quiet import quietly
from qat.tasks.huggingface import load_tokenizer, longest_input, name_for_report
from qat.tasks.libraries import optional_library

Kind = Literal["images", "texts", "sounds"]
DEFAULT_MAX_LENGTH, DEFAULT_SAMPLE_RATE = 128, 16000
#: A decoder is calibrated on up to this many tokens of the float model's own answer to each sample.
_ANSWER_TOKENS = 24
_BATCH_SIZE = 16


@dataclass
class Preprocessing:
    #: None takes any kind.
    kind: Kind | None
    #: From a list of PIL images, strings or waveforms.
    call_on: Callable[[list[Any]], Example]
    #: For the report.
    description: dict[str, Any]
    batch_size: int = _BATCH_SIZE
    sample_rate: int = DEFAULT_SAMPLE_RATE


def by_function(function: Callable[[Any], Any]) -> Preprocessing:
    """`function` takes one sample, and returns the model's inputs without their batch axis."""

    def call_on(samples: list[Any]) -> Example:
        try:
            return as_example(torch.utils.data.default_collate(list(map(function, samples))))
        except (RuntimeError, TypeError) as error:
            raise ConfigError(
                f"preprocess failed, or its results do not stack ({first_line(error)}). Make it return tensors of one "
                "shape, or set batch_size=1."
            ) from error

    return Preprocessing(None, call_on, {"function": getattr(function, "__qualname__", type(function).__name__)})


def _of_timm(model: nn.Module) -> Preprocessing:
    library = optional_library("timm.data", "timm")
    settings = library.resolve_model_data_config(model)
    if size := getattr(getattr(model, "patch_embed", None), "img_size", None):
        settings["input_size"] = (settings["input_size"][0], *size)  # It may have been built for another.
    return Preprocessing("images", by_function(library.create_transform(**settings)).call_on, settings)


def _of_torchvision(model: nn.Module) -> Preprocessing:
    transform = vars(model)[TRANSFORMS]
    description = {"torchvision": transform.describe()}
    if type(model).__module__.startswith("torchvision.models.detection"):
        return Preprocessing("images", lambda images: Example((list(map(transform, images)),), {}), description, 1)
    # A segmenter's images keep their proportions.
    return Preprocessing(
        "images", by_function(transform).call_on, description, _BATCH_SIZE if hasattr(transform, "crop_size") else 1
    )


def _of_texts(model: Any, max_length: int | None, fixed_sizes: bool) -> Preprocessing:
    tokenizer = load_tokenizer(model.name_or_path)
    tokenizer.padding_side, longest = "right", longest_input(model.config, tokenizer)
    if max_length is not None and not 4 <= max_length <= longest:
        raise ConfigError(f"max_length={max_length} is not allowed. Use a length from 4 to {longest}.")
    length = max_length or min(DEFAULT_MAX_LENGTH, longest)
    settings = {"padding": "max_length" if fixed_sizes else "longest", "truncation": True, "max_length": length}
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.pad_token_id  # A decoder classifies by the last token before these.
    description = {"tokenizer": name_for_report(model.name_or_path), **settings}
    return Preprocessing(
        "texts", lambda texts: as_example(tokenizer(texts, return_tensors="pt", **settings)), description
    )


def _of_processor(model: Any, kind: Kind) -> Preprocessing:
    library = optional_library("transformers")
    auto = library.AutoImageProcessor if kind == "images" else library.AutoFeatureExtractor
    try:
        with quietly():
            processor = auto.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"The processor of {model.name_or_path!r} could not be loaded ({first_line(error)}). Save it beside the "
            "model, or give preprocess=."
        ) from error
    description, rate = json.loads(processor.to_json_string()), getattr(processor, "sampling_rate", DEFAULT_SAMPLE_RATE)
    settings = {"sampling_rate": rate} if kind == "sounds" else {}
    # Only a crop or a fixed size lets samples share a batch without padding, and those are the small ones.
    is_fixed = kind == "images" and (
        description.get("do_center_crop") or "height" in description.get("size", ()) or description.get("crop_pct")
    )

    def call_on(samples: list[Any]) -> Example:
        return as_example(processor(samples, return_tensors="pt", **settings))

    return Preprocessing(kind, call_on, description, _BATCH_SIZE if is_fixed else 1, rate)


def own_preprocessing(model: Any, max_length: int | None, fixed_sizes: bool) -> Preprocessing:
    if TRANSFORMS in vars(model):
        return _of_torchvision(model)
    if getattr(model, "pretrained_cfg", None):
        return _of_timm(model)
    main = getattr(model, "main_input_name", None) if getattr(model, "name_or_path", None) else None
    if main == "input_ids":
        return _of_texts(model, max_length, fixed_sizes)
    if main in ("pixel_values", "input_features", "input_values"):
        return _of_processor(model, "images" if main == "pixel_values" else "sounds")
    raise ConfigError(
        f"A {type(model).__name__} does not say how its inputs are made. Give preprocess=, a function from one image, "
        "text or waveform to its input, or give the inputs themselves, as tensors or in an .npz file."
    )


def with_own_answers(model: Any, call: Example) -> Example:
    """An encoder-decoder needs tokens for its decoder too. Without labels, they are those that it generates."""
    config = getattr(model, "config", None)
    if (
        not (getattr(config, "is_encoder_decoder", False) and model.can_generate())
        or "decoder_input_ids" in call.kwargs
    ):
        return call
    seen = []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        seen.append(ids)  # Whisper's result leaves out the prompt that it has made.
        return scores

    note_all = optional_library("transformers").LogitsProcessorList([note])
    settings = {"max_new_tokens": _ANSWER_TOKENS, "num_beams": 1, "do_sample": False, "use_cache": True}
    with quietly():
        placed = call.placed_like(model)
        model.generate(*placed.args, **placed.kwargs, **settings, logits_processor=note_all)
    return call._replace(kwargs={**call.kwargs, "decoder_input_ids": max(seen, key=lambda ids: ids.shape[1]).cpu()})
