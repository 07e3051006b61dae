"""Reads a Hugging Face model's config and tokenizer, without its weights. Code that comes with it is never run."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from qat.support.errors import DataError, first_line
from qat.tasks.libraries import loading_failed, optional_library

#: These number their positions from the pad id plus one, so the first ones are not for tokens.
_POSITIONS_AFTER_PAD = ("roberta", "xlm-roberta", "camembert", "longformer", "mpnet")


def load_config(name: str) -> Any:
    """The model's config.

    Args:
        name: A model on the Hub, or a folder.
    """
    library = optional_library("transformers")
    try:
        return library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise loading_failed(name, error) from error


def load_tokenizer(name: str) -> Any:
    """The tokenizer, which pads with its end token if it has no pad token.

    Args:
        name: A model on the Hub, or a folder.
    """
    library = optional_library("transformers")
    remedy = "Save the model's tokenizer there too, or set data.tokenizer to a name or folder that has it."
    try:
        tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        raise DataError(f"The tokenizer {name!r} could not be loaded ({first_line(error)}). {remedy}") from error
    # From a config alone, transformers builds a tokenizer of special tokens and at most a mark for spaces.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - {*tokenizer.all_special_tokens}) < 2:
        raise DataError(f"{name!r} has no tokenizer files, so every word would be unknown. {remedy}")
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise DataError(f"The tokenizer {name!r} has no pad or end token to pad with. Save it with a pad_token.")
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def longest_input(config: Any, tokenizer: Any) -> int:
    """The most tokens that both the model and the tokenizer allow.

    Args:
        config: The model's config.
        tokenizer: Its tokenizer.
    """
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if positions is None or positions < 1:
        return int(tokenizer.model_max_length)
    if config.model_type in _POSITIONS_AFTER_PAD:
        positions -= tokenizer.pad_token_id + 1
    return int(min(positions, tokenizer.model_max_length))


def with_generation_config(model: Any, name: str) -> Any:
    """For a model that was built from its config alone. Many have no such settings of their own."""
    with suppress(OSError):
        model.generation_config = optional_library("transformers").GenerationConfig.from_pretrained(name)
    return model


def name_for_report(name: str) -> str:
    """A report travels with its file, so it does not say where on this machine a folder is."""
    return Path(name).resolve().name if Path(name).is_dir() else name
