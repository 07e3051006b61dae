"""Models that recipes build: two small ones of our own, and those of torchvision, timm and Hugging Face by name."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from qat.errors import ConfigError, first_line, require_one_of


def _conv(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _conv(inputs, outputs, stride), _conv(outputs, outputs)
        self.skip = nn.Identity() if (inputs, stride) == (outputs, 1) else _conv(inputs, outputs, stride, kernel=1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(torch.relu(self.first(x))) + self.skip(x))


class SmallResNet(nn.Module):
    """Each block after the first halves the image and doubles the channels."""

    def __init__(
        self, num_classes: int = 10, in_channels: int = 1, width: int = 32, depth: int = 2, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if min(num_classes, in_channels, width, depth) < 1:
            raise ConfigError("num_classes, in_channels, width and depth must each be 1 or more.")
        self.stem = nn.Sequential(*_conv(in_channels, width), nn.ReLU())
        blocks = [ResidualBlock(width << max(i - 1, 0), width << i, 2 if i else 1) for i in range(depth)]
        self.blocks = nn.Sequential(*blocks)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width << (depth - 1), num_classes)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.dropout(self.blocks(self.stem(image)).mean(dim=(2, 3))))


class RecurrentClassifier(nn.Module):
    """Classifies padded sequences of (batch, time, `in_channels`) by the mean output of a recurrent layer."""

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
        between = dropout if depth > 1 else 0.0
        self.rnn = getattr(nn, cell.upper())(in_channels, width, depth, dropout=between, bidirectional=bidirectional)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width * (1 + bidirectional), num_classes)

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(features, lengths.cpu(), batch_first=True, enforce_sorted=False)
        outputs, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0])
        return self.head(self.dropout(outputs.sum(dim=0) / lengths[:, None]))


def optional_library(name: str, extra: str = "") -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        extra = extra or name
        raise ConfigError(
            f"This needs the `{extra}` extra. Run pip install {name}, or QAT_EXTRAS={extra} ./launch.sh."
        ) from error


def _download_failed(name: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"The pretrained model {name!r} could not be loaded ({first_line(error)}). Check the name and the network, "
        "or set model.pretrained=false and load weights with init_from=FILE."
    )


def torchvision_model(name: str, num_classes: int, pretrained: bool = True) -> nn.Module:
    import torchvision

    if "." in name or "/" in name:
        raise ConfigError(f"model.name={name} is not one of torchvision's. For a timm model, add model=timm.")
    require_one_of("model.name", name, torchvision.models.list_models(torchvision.models))
    model = torchvision.models.get_model(name, num_classes=num_classes)
    if not pretrained:
        return model
    try:
        weights = torchvision.models.get_model(name, weights="DEFAULT").state_dict()
    except OSError as error:
        raise _download_failed(name, error) from error
    # The classifier starts afresh if it is for another number of classes.
    own = model.state_dict()
    model.load_state_dict({key: value for key, value in weights.items() if own[key].shape == value.shape}, strict=False)
    return model


def timm_model(
    name: str, num_classes: int, pretrained: bool = True, options: dict[str, Any] | None = None
) -> nn.Module:
    timm = optional_library("timm")
    if ":" not in name:
        require_one_of("model.name", name.partition(".")[0], timm.list_models())
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=num_classes, **(options or {}))
    except (OSError, RuntimeError) as error:
        raise _download_failed(name, error) from error


def huggingface_classifier(name: str, num_classes: int, pretrained: bool = True) -> nn.Module:
    """`name` is a model on the Hub or a folder. Code that comes with a model is never run."""
    library = optional_library("transformers")
    classifier, safe = library.AutoModelForSequenceClassification, {"trust_remote_code": False}
    try:
        config = library.AutoConfig.from_pretrained(name, **safe)
        config.num_labels, config.use_cache = num_classes, False
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = config.eos_token_id
        if not pretrained:
            return classifier.from_config(config, dtype=torch.float32, **safe)
        options = {"config": config, "ignore_mismatched_sizes": True, "dtype": torch.float32}
        return classifier.from_pretrained(name, **options, **safe).train()
    except (OSError, ValueError) as error:
        raise _download_failed(name, error) from error
