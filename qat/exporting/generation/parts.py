"""The files of a generating model, each with the calls to export and to time it on."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat.exporting.capture.declared_axes import Axes, Axis
from qat.exporting.capture.dynamic_shapes import resized, sizes
from qat.exporting.generation.running import encoder_beside
from qat.exporting.generation.views import CrossDecoder, Decoder, Encoder, start_tokens
from qat.exporting.interface.signature import by_name, flat, parameters_of
from qat.exporting.write import Part
from qat.support.errors import ConfigError
from qat.support.examples import Example

#: The sizes that a step is exported at. They differ, so that no two are taken for the same.
_BATCH, _NEW, _PAST = 2, 3, 5
_TOKENS = {0: Axis("batch_size"), 1: Axis("sequence_length")}
_ALL_TOKENS = Axis(
    "past_sequence_length + sequence_length", formula=lambda n: n["past_sequence_length"] + n["sequence_length"]
)


def generating_model(network: nn.Module) -> Any:
    """The transformers model, which a LightningModule or PEFT may wrap."""
    for module in network.modules():
        if hasattr(type(module), "can_generate") and module.can_generate():  # type: ignore[operator]
            return module
    raise ConfigError(
        f"generate=True needs a Hugging Face model that generates, and {type(network).__name__} holds none. "
        "Load it with its head, as AutoModelForCausalLM and AutoModelForSeq2SeqLM do."
    )


def prompts(ids: Tensor, mask: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Two prompts of that length out of these tokens, and their mask. The second is padded on the left."""
    real = ids[mask.bool()]
    padded = torch.ones(_BATCH, length, dtype=torch.long)
    padded[1, :2] = 0
    return real[torch.arange(_BATCH * length) % len(real)].view(_BATCH, length), padded


def _axes(view: nn.Module, call: Example) -> Axes:
    def of(name: str) -> dict[int, Axis]:
        if name == "attention_mask":
            return {0: _TOKENS[0], 1: _ALL_TOKENS}
        if name == "encoder_attention_mask":
            return {0: _TOKENS[0], 1: Axis(is_required=False)}
        if ".encoder." in name:
            return {0: _TOKENS[0], 2: Axis("encoder_sequence_length", is_required=False)}
        return {0: _TOKENS[0], 2: Axis("past_sequence_length")} if name.startswith("past_") else _TOKENS

    names = flat(by_name(parameters_of(view.forward), call))
    return {(index, position): axis for index, name in enumerate(names) for position, axis in of(name).items()}


def _with_batch(call: Example, size: int) -> Example:
    return resized(call, [at for at in sizes(call) if at[1] == 0], size)


def _reads_mask(encoder: Encoder, inputs: dict[str, Tensor]) -> bool:
    """Whisper takes a mask, and ignores it."""
    if "attention_mask" not in inputs or "input_ids" in inputs:
        return "attention_mask" in inputs
    other = inputs["attention_mask"].clone()
    other[:, other.shape[1] // 2 :] = 1 - other[:, other.shape[1] // 2 :]
    return not torch.equal(
        *(encoder(**each)["last_hidden_state"] for each in (inputs, inputs | {"attention_mask": other}))
    )


def generation_parts(network: nn.Module, example: Example, path: Path) -> list[Part]:
    """An encoder's file, if there is one, and then the decoder's. `example` is an ordinary call of the model."""
    model = generating_model(network)
    view = Encoder(model, takes_mask=True) if model.config.is_encoder_decoder else Decoder(model)
    if (inputs := view.inputs_in(example)) is None:
        raise ConfigError(
            f"generate=True needs an example with {model.main_input_name}. Pass what the processor gives."
        )
    if isinstance(view, Decoder):
        ids, mask = prompts(inputs["input_ids"], inputs["attention_mask"], _PAST + _NEW)
        step = view.step(ids, mask, _PAST)
        return [Part(path.name, view, step, _axes(view, step), view.step(ids[:1], mask[:1], _PAST + _NEW - 1))]

    view.takes_mask = _reads_mask(view, inputs)
    source: Any = view.call_like(example)
    pair, one = _with_batch(source, _BATCH), _with_batch(source, 1)
    decoder = CrossDecoder(view, one(view)["last_hidden_state"].shape[-1])
    ids = torch.cat((start_tokens(model, _BATCH), torch.arange(_BATCH * (_PAST + _NEW - 1)).view(_BATCH, -1)), dim=1)
    step = decoder.step(pair, ids, _PAST)
    lengths = {at: Axis(is_required=False) for at, size in sizes(pair).items() if size > 1}
    batch = {at: _TOKENS[0] for at in lengths if at[1] == 0}
    return [
        Part(encoder_beside(path).name, view, pair, lengths | batch, one),
        Part(path.name, decoder, step, _axes(decoder, step), decoder.step(one, ids[:1], _PAST + _NEW - 1)),
    ]
