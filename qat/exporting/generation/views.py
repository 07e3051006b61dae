"""One step of generation, and the encoder before it, with the inputs and outputs that Optimum's ONNX files have."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from qat.exporting.generation.caches import Layers, cache_of, layers_of
from qat.exporting.generation.configs import stored_configs
from qat.exporting.interface.signature import by_name, parameters_of
from qat.exporting.interface.view import View
from qat.support.errors import ExportError
from qat.support.examples import Example


def positions_of(mask: Tensor) -> Tensor:
    """As transformers' loop numbers the tokens of a padded batch."""
    return (mask.cumsum(-1) - 1) * mask


def start_tokens(model: Any, count: int) -> Tensor:
    configs = (model.generation_config, model.config)
    ids = (getattr(each, name, None) for name in ("decoder_start_token_id", "bos_token_id") for each in configs)
    return torch.full((count, 1), next((each for each in ids if isinstance(each, int)), 0))


class _Generating(View):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        if not takes_cache or not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
            raise ExportError(
                f"generate=True needs a model whose state is keys and values, and {type(model).__name__}'s is not. "
                "Export it without, and call it on the whole text for each token."
            )

    def inputs_in(self, call: Example) -> dict[str, Tensor] | None:
        """The model's main input and its mask, out of a call. None if it has no such input."""
        given, main = by_name(parameters_of(self.model.forward), call), self.model.main_input_name
        if not isinstance(given.get(main), Tensor):
            return None
        if (mask := given.get("attention_mask")) is None and main == "input_ids":
            mask = torch.ones_like(given[main])
        ids = {main: given[main] if given[main].is_floating_point() else given[main].long()}
        return ids if mask is None else {**ids, "attention_mask": mask.long()}


class Decoder(_Generating):
    """A decoder-only model on some new tokens. The past may be empty, so one file does the prompt too."""

    judged_output = "logits"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def metadata(self) -> dict[str, Any]:
        return {"generation": stored_configs(self.model)}

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor | None, past_key_values: Layers
    ) -> dict[str, Any]:
        cache, positions = cache_of(past_key_values), {"position_ids": position_ids} if self.takes_positions else {}
        result = self.model(
            input_ids=input_ids, attention_mask=attention_mask, cache=cache, use_cache=True, **positions
        )
        return {"logits": result[0], "present": layers_of(cache)}

    def step(self, ids: Tensor, mask: Tensor, past: int) -> Example:
        """The call on the tokens after the first `past`."""
        positions, count = positions_of(mask), max(past, 1)
        first = self(ids[:, :count], mask[:, :count], positions[:, :count], [])["present"]
        layers = [{name: x[:, :, :past].contiguous() for name, x in layer.items()} for layer in first]
        new_positions = positions[:, past:].contiguous() if self.takes_positions else None
        return Example((ids[:, past:].contiguous(), mask, new_positions, layers), {})

    def call_like(self, call: Example) -> Example | None:
        return ((given := self.inputs_in(call)) and self.step(given["input_ids"], given["attention_mask"], 0)) or None


class Encoder(_Generating):
    """The encoder, and the keys and values that the decoder's cross-attention makes of its result.

    They never change. With them here, one decoder file does all steps, and copies none of them.
    """

    judged_output = "last_hidden_state"

    def __init__(self, model: Any, takes_mask: bool) -> None:
        super().__init__(model)
        self.takes_mask = takes_mask

    def forward(self, **inputs: Tensor) -> dict[str, Any]:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        start = start_tokens(self.model, inputs[self.model.main_input_name].shape[0])
        # Nothing reads the decoder's own results, so the file leaves its other layers out.
        result = self.model(**inputs, decoder_input_ids=start, cache=cache, use_cache=True, return_dict=True)
        present = [{"encoder": layer} for layer in layers_of(cache.cross_attention_cache)]
        return {"last_hidden_state": result.encoder_last_hidden_state, "present": present}

    def call_like(self, call: Example) -> Example | None:
        given = self.inputs_in(call) or {}
        inputs = {name: x for name, x in given.items() if self.takes_mask or name != "attention_mask"}
        return Example((), inputs) if inputs else None


class CrossDecoder(_Generating):
    """The decoder of an encoder-decoder on some new tokens, as Optimum's `decoder_with_past_model.onnx` has it."""

    judged_output = "logits"

    def __init__(self, encoder: Encoder, width: int) -> None:
        super().__init__(encoder.model)
        self.encoder, self.width = encoder, width

    def metadata(self) -> dict[str, Any]:
        return {"generation": stored_configs(self.model)}

    def forward(
        self, input_ids: Tensor, encoder_attention_mask: Tensor | None, past_key_values: list[dict[str, Any]]
    ) -> dict[str, Any]:
        own, cross = (
            cache_of(each[part] for each in past_key_values if part in each) for part in ("decoder", "encoder")
        )
        keys = cross.layers[0].keys
        # With the keys and values at hand, the model reads only the shape of the encoder's result.
        encoded = BaseModelOutput(keys.new_zeros(keys.shape[0], keys.shape[2], self.width))  # type: ignore[arg-type]
        inputs = {"encoder_outputs": encoded, "attention_mask": encoder_attention_mask, "decoder_input_ids": input_ids}
        result = self.model(**inputs, cache=EncoderDecoderCache(own, cross), use_cache=True)
        return {"logits": result[0], "present": [{"decoder": layer} for layer in layers_of(own)]}

    def step(self, source: Example, ids: Tensor, past: int) -> Example:
        """The call on the tokens after the first `past`. `source` is the encoder's."""
        mask, cross = source.kwargs.get("attention_mask"), source(self.encoder)["present"]
        first = self(ids[:, : max(past, 1)], mask, cross)["present"]
        layers = [
            {"decoder": {name: x[:, :, :past].contiguous() for name, x in own["decoder"].items()}, **other}
            for own, other in zip(first, cross, strict=True)
        ]
        return Example((ids[:, past:].contiguous(), mask, layers), {})

    def call_like(self, call: Example) -> Example | None:
        if (source := self.encoder.call_like(call)) is None:
            return None
        start = start_tokens(self.model, len(source.kwargs[self.model.main_input_name]))
        ids, labels = call.kwargs.get("decoder_input_ids"), call.kwargs.get("labels")
        if ids is None:
            ids = start if labels is None else torch.cat((start, F.relu(labels[:, :-1])), dim=1)
        return self.step(source, ids.long(), 0)
