"""Fills in the settings that a named model was trained with, so that a run's config holds them for good."""

import copy
from typing import Any

import torch

from qat.support.errors import ConfigError
from qat.tasks import huggingface, models
from qat.tasks.libraries import optional_library
from qat.tasks.text import DEFAULT_MAX_LENGTH

Section = dict[str, Any]

_IMAGE_FOLDER = "qat.tasks.image_folder.ImageFolder"
_TEXT_FILES = "qat.tasks.text.TextFiles"


def completed(model: Section, data: Section | None) -> tuple[Section, Section | None]:
    """Returns copies of a new run's `model` and `data` sections, with the model's own settings where none is given.

    No weights are downloaded. The result builds the same architecture and inputs with `pretrained` true or false.

    Args:
        model: The `model` section, with its `_target_` and with interpolations resolved.
        data: The `data` section likewise, or None.
    """
    model, data = copy.deepcopy(model), copy.deepcopy(data)
    if not isinstance(model.get("name"), str):
        return model, data
    target = model.get("_target_")
    images = data if data and data.get("_target_") == _IMAGE_FOLDER else None
    if target == "qat.tasks.models.torchvision_model":
        _complete_torchvision(model, images)
    elif target == "qat.tasks.models.timm_model" and images:
        _complete_timm(model, images)
    elif target == "qat.tasks.models.huggingface_classifier" and data and data.get("_target_") == _TEXT_FILES:
        _complete_huggingface(model, data)
    return model, data


def _fill(section: Section, **values: Any) -> None:
    for key, value in values.items():
        if section.get(key) is None:
            section[key] = value


def _options(model: Section) -> Section:
    if not isinstance(options := model.get("options") or {}, dict):
        raise ConfigError(f"model.options={options!r} is not allowed. Set each as model.options.NAME=VALUE.")
    return options


def _fill_options(model: Section, **values: Any) -> None:
    model["options"] = _options(model)
    _fill(model["options"], **values)


def _side(size: Any) -> Any:
    """A size is one number, or ends with the height and the width."""
    return size[-1] if isinstance(size, list | tuple) else size


def _build_for_size(model: Section, option: str, size: Any, own_size: int) -> None:
    """For a model that takes one input size only."""
    if size != own_size:
        _fill_options(model, **{option: [size, size] if option == "input_size" else size})
    if (built_for := _side(_options(model).get(option) or size)) != size:
        raise ConfigError(f"model.options.{option} is {built_for}, but data.image_size is {size}. Set only the latter.")


def _complete_torchvision(model: Section, images: Section | None) -> None:
    name = model["name"]
    pretrained = model.get("pretrained", True)
    settings = models.torchvision_weights(name).transforms()
    own_size = settings.crop_size[0]
    if name in ("googlenet", "inception_v3"):
        # Their weights expect rescaled input. No loss trains the auxiliary heads, which also fail on small images.
        _fill_options(model, transform_input=True, aux_logits=False, init_weights=not pretrained)
    size_option = {"vit": "image_size", "maxvit": "input_size"}.get(name.partition("_")[0])
    size = _side(_options(model).get(size_option or "")) or own_size
    if images is not None:
        _fill(
            images,
            image_size=size,
            mean=list(settings.mean),
            std=list(settings.std),
            crop_share=min(own_size / settings.resize_size[0], 1.0),
            interpolation=settings.interpolation.value,
        )
        size = images["image_size"]
    if size_option is not None:
        if pretrained and size != own_size:
            raise ConfigError(
                f"The pretrained {name} takes only images of {own_size} pixels, not {size}. "
                "Leave data.image_size out, or use model=timm, which adapts the weights."
            )
        # Without weights, torchvision builds each of these for 224 pixels.
        _build_for_size(model, size_option, size, own_size=224)


def _complete_timm(model: Section, images: Section) -> None:
    options = _options(model)
    # Only a built model has the config of every kind of name, such as hf-hub:, with the options applied.
    with torch.random.fork_rng(devices=[]):
        built = models.timm_model(model["name"], num_classes=2, pretrained=False, options=options)
    settings = optional_library("timm.data", "timm").resolve_model_data_config(built)
    channels, height, width = settings["input_size"]
    if (channels := options.get("in_chans") or channels) != 3:
        raise ConfigError(f"The model takes {channels} channels, and images have 3. Set model.options.in_chans=3.")
    _fill(
        images,
        image_size=_side(options.get("img_size")) or width,
        mean=[float(value) for value in settings["mean"]],
        std=[float(value) for value in settings["std"]],
        crop_share=min(float(settings["crop_pct"]), 1.0),
        interpolation=settings["interpolation"],
    )
    if settings["crop_mode"] == "squash":
        _fill(images, squash=True)
    if built.pretrained_cfg.get("fixed_input_size") and not options.get("dynamic_img_size"):  # type: ignore[operator, union-attr]
        _build_for_size(model, "img_size", images["image_size"], own_size=width if height == width else 0)


def _complete_huggingface(model: Section, texts: Section) -> None:
    config = huggingface.load_config(model["name"])
    _fill(texts, tokenizer=model["name"])
    tokenizer = huggingface.load_tokenizer(texts["tokenizer"])
    rows = getattr(config.get_text_config(), "vocab_size", None)
    if rows is not None and max(tokenizer.vocab_size, tokenizer.pad_token_id + 1) > rows:
        raise ConfigError(
            f"The tokenizer {texts['tokenizer']!r} has {len(tokenizer)} tokens, and the model only {rows}. "
            "Set data.tokenizer to the one that the model was trained with."
        )
    # A decoder classifies by the last token that is not padding, and tells padding by this id.
    _fill(model, pad_token_id=tokenizer.pad_token_id)
    if model["pad_token_id"] != tokenizer.pad_token_id:
        raise ConfigError(
            f"model.pad_token_id is {model['pad_token_id']}, but the tokenizer pads with {tokenizer.pad_token_id}. "
            "Leave it out."
        )
    # XLNet classifies by the last position, whatever is there.
    if getattr(config, "summary_type", None) == "last":
        _fill(texts, padding_side="left")
    longest = huggingface.longest_input(config, tokenizer)
    _fill(texts, max_length=min(DEFAULT_MAX_LENGTH, longest))
    if isinstance(texts["max_length"], int) and texts["max_length"] > longest:
        raise ConfigError(f"data.max_length={texts['max_length']} is more than the model takes. Use {longest} or less.")
