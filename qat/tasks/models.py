"""Models that recipes build: two small ones of our own, and those of torchvision, timm and Hugging Face by name."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qat.support.errors import ConfigError, first_line, require_one_of
from qat.tasks.huggingface import load_config
from qat.tasks.libraries import loading_failed, optional_library, torchvision_state


def _conv(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _require_dropout(dropout: float) -> None:
    if not 0 <= dropout < 1:
        raise ConfigError(f"model.dropout={dropout} is not allowed. Use 0, or a share below 1.")


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions and a skip connection.

    Args:
        inputs: Input channels.
        outputs: Output channels.
        stride: The first convolution's stride.
    """

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _conv(inputs, outputs, stride), _conv(outputs, outputs)
        self.skip = nn.Identity() if (inputs, stride) == (outputs, 1) else _conv(inputs, outputs, stride, kernel=1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(torch.relu(self.first(x))) + self.skip(x))


class SmallResNet(nn.Module):
    """A residual CNN. Each block after the first halves the image and doubles the channels.

    Args:
        num_classes: Outputs.
        in_channels: The image's channels.
        width: The first block's channels.
        depth: The number of blocks.
        dropout: The share of features dropped before the classifier.
    """

    def __init__(
        self, num_classes: int = 10, in_channels: int = 1, width: int = 32, depth: int = 2, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if min(num_classes, in_channels, width, depth) < 1:
            raise ConfigError("num_classes, in_channels, width and depth must each be 1 or more.")
        _require_dropout(dropout)
        self.stem = nn.Sequential(*_conv(in_channels, width), nn.ReLU())
        blocks = [ResidualBlock(width << max(i - 1, 0), width << i, 2 if i else 1) for i in range(depth)]
        self.blocks = nn.Sequential(*blocks)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width << (depth - 1), num_classes)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.dropout(self.blocks(self.stem(image)).mean(dim=(2, 3))))


class RecurrentClassifier(nn.Module):
    """Classifies padded sequences of (batch, time, `in_channels`) by the mean output of a recurrent layer.

    Args:
        num_classes: Outputs.
        in_channels: Features per time step.
        cell: `lstm`, `gru` or `rnn`.
        width: The hidden state's size.
        depth: The number of recurrent layers.
        bidirectional: Whether sequences are also read backwards.
        dropout: The share of features dropped between layers and before the classifier.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        cell: str = "lstm",
        width: int = 128,
        depth: int = 1,
        bidirectional: bool = True,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        require_one_of("model.cell", cell, ("lstm", "gru", "rnn"))
        _require_dropout(dropout)
        between = dropout if depth > 1 else 0.0
        self.rnn = getattr(nn, cell.upper())(in_channels, width, depth, dropout=between, bidirectional=bidirectional)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width * (1 + bidirectional), num_classes)

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(features, lengths.cpu(), batch_first=True, enforce_sorted=False)
        outputs, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0])
        return self.head(self.dropout(outputs.sum(dim=0) / lengths[:, None]))


def torchvision_weights(name: str) -> Any:
    """Describes the model's default weights, without downloading them.

    Args:
        name: One of torchvision's classifiers.
    """
    import torchvision

    if "." in name or "/" in name:
        raise ConfigError(f"model.name={name} is not one of torchvision's. For a timm model, add model=timm.")
    require_one_of("model.name", name, torchvision.models.list_models(torchvision.models))
    return torchvision.models.get_model_weights(name).DEFAULT


def _weights_do_not_fit(name: str, keys: Iterable[str]) -> ConfigError:
    return ConfigError(
        f"The pretrained weights of {name!r} do not fit the model, first at {min(keys)}. Only the classifier may "
        "differ. Undo the options or config values that change its layers, or set model.pretrained=false."
    )


def torchvision_model(
    name: str, num_classes: int, pretrained: bool = True, options: dict[str, Any] | None = None
) -> nn.Module:
    """One of torchvision's classifiers.

    Args:
        name: Its name, such as `resnet18`.
        num_classes: The classifier starts afresh if the weights are for another number.
        pretrained: Whether to load the default weights.
        options: More arguments for its constructor.
    """
    import torchvision

    weights = torchvision_weights(name)
    model = torchvision.models.get_model(name, num_classes=num_classes, **(options or {}))
    if not pretrained:
        return model
    loaded = torchvision_state(name, weights)
    state = model.state_dict()  # Changed in place, to keep the layers' versions that it carries.
    categories = len(weights.meta["categories"])
    misfits = [key for key in state.keys() ^ loaded.keys() if not key.lower().startswith("aux")]
    for key in state.keys() & loaded.keys():
        own, shape = state[key].shape, loaded[key].shape
        if own == shape:
            state[key] = loaded[key]
        elif (own[0], shape[0], own[1:]) != (num_classes, categories, shape[1:]):
            misfits.append(key)
    if misfits:
        raise _weights_do_not_fit(name, misfits)
    model.load_state_dict(state)
    return model


def timm_model(
    name: str, num_classes: int, pretrained: bool = True, options: dict[str, Any] | None = None
) -> nn.Module:
    """One of timm's classifiers.

    Args:
        name: Its name, such as `resnet18.a1_in1k`.
        num_classes: The classifier starts afresh if the weights are for another number.
        pretrained: Whether to load its weights.
        options: More arguments for `timm.create_model`.
    """
    timm = optional_library("timm")
    if ":" not in name:
        require_one_of("model.name", name.partition(".")[0], timm.list_models())
    try:
        if pretrained and options:
            # With a new classifier, timm lets any layer go without weights. With the original one it is strict.
            timm.create_model(name, pretrained=True, **options)
        return timm.create_model(name, pretrained=pretrained, num_classes=num_classes, **(options or {}))
    except (TypeError, ValueError, AssertionError) as error:
        raise ConfigError(f"{name!r} cannot be built ({first_line(error)}). Check model.options.") from error
    except (OSError, RuntimeError) as error:
        if "loading state_dict" in str(error):
            raise _weights_do_not_fit(name, re.findall(r"\w+(?:\.\w+)+", str(error))[:1] or ["a layer"]) from error
        raise loading_failed(name, error) from error


def huggingface_classifier(
    name: str, num_classes: int, pretrained: bool = True, pad_token_id: int | None = None
) -> nn.Module:
    """A Hugging Face sequence classifier. Code that comes with a model is never run.

    Args:
        name: A model on the Hub, or a folder.
        num_classes: The classifier starts afresh if the weights have none for this number.
        pretrained: Whether to load its weights.
        pad_token_id: What the tokenizer pads with. Unless set, the config's pad token, or else its first end token.
    """
    classifier = optional_library("transformers").AutoModelForSequenceClassification
    config = load_config(name)
    config.num_labels = num_classes
    text_config = config.get_text_config()
    if pad_token_id is None:
        pad_token_id = getattr(text_config, "pad_token_id", None)
    if pad_token_id is None:
        end = getattr(text_config, "eos_token_id", None)
        pad_token_id = end[0] if isinstance(end, list) else end
    for each in (config, text_config):
        each.pad_token_id = pad_token_id
        each.use_cache = False
    settings = {"dtype": torch.float32, "trust_remote_code": False}
    try:
        if not pretrained:
            return classifier.from_config(config, **settings)
        model, loading = classifier.from_pretrained(
            name, use_kernels=False, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **settings
        )
    except (OSError, ValueError) as error:
        raise loading_failed(name, error) from error
    fresh = [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]
    # The pooler feeds only the classifier, and a model that was trained on masked words has none.
    if misfits := [key for key in fresh if key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key]:
        raise _weights_do_not_fit(name, misfits)
    return model.train()
