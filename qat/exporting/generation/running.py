"""Makes a transformers model compute with exported files, so that its own `generate` runs them."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from qat.exporting.generation.caches import Layers, filled, layers_of
from qat.exporting.generation.configs import weightless_model
from qat.exporting.generation.suppression import suppressing_by_index
from qat.exporting.interface.loaded_model import LoadedModel
from qat.exporting.interface.signature import by_name, parameters_of
from qat.support.errors import ExportError
from qat.support.examples import Example
from qat.support.overriding import overriding

_KINDS = ("key", "value")
#: These change no logit.
_WITHOUT_EFFECT = {"use_cache", "return_dict", "logits_to_keep"}


def encoder_beside(decoder: Path) -> Path:
    return decoder.with_name(f"encoder_{decoder.name}")


def _refuse_others(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        is_full_mask = name.endswith("attention_mask") and isinstance(value, Tensor) and bool(value.all())
        if value is not None and value is not False and name not in _WITHOUT_EFFECT and not is_full_mask:
            raise ExportError(f"A file for generation has no {name}. Leave it out, or export without generate=True.")


def _named(layers: Layers, part: str) -> dict[str, Tensor]:
    return {f"past_key_values.{i}.{part}{kind}": x for i, layer in enumerate(layers) for kind, x in layer.items()}


def _present(outputs: Any, part: str) -> Layers:
    count = sum(name.endswith(f".{part}key") for name in outputs)
    return [{kind: outputs[f"present.{i}.{part}{kind}"] for kind in _KINDS} for i in range(count)]


def _ids(x: Any, name: str) -> Tensor:
    if not isinstance(x, Tensor) or x.is_floating_point() or x.dim() != 2:
        raise ExportError(f"The file needs {name} as integers of (batch, tokens). Tokenize with return_tensors='pt'.")
    return x.to("cpu", torch.long)


class Files:
    """A decoder, and perhaps its encoder, behind the signatures of the model's own two `forward` methods."""

    def __init__(self, model: Any, decoder: LoadedModel, encoder: LoadedModel | None) -> None:
        self.model, self.decoder, self.encoder = model, decoder, encoder
        self.parameters = parameters_of(model.forward)

    @contextmanager
    def in_place_of_layers(self) -> Iterator[None]:
        with ExitStack() as undo:
            stand_ins = [
                (self.model, self.forward),
                *([(self.model.get_encoder(), self.encode)] if self.encoder else []),
            ]
            for module, function in stand_ins:
                # The loop reads the signature to know what to pass.
                wrapper = functools.wraps(module.forward, updated=())(functools.partial(function))
                undo.enter_context(overriding(module, forward=wrapper))
            yield

    def encode(self, *args: Any, **given: Any) -> Any:
        """The keys and values go along as more entries, which beam search repeats like any other."""
        assert self.encoder is not None
        main = self.model.main_input_name
        x, mask = args[0] if args else given.pop(main, None), given.pop("attention_mask", None)
        _refuse_others(given)
        inputs = {main: _ids(x, main) if main == "input_ids" else x}
        if "attention_mask" in self.encoder.shapes and (mask is not None or main == "input_ids"):
            inputs["attention_mask"] = torch.ones_like(inputs[main]) if mask is None else _ids(mask, "attention_mask")
        outputs = self.encoder.outputs(self.encoder.inputs(Example((), inputs)))
        result = BaseModelOutput()
        for name, output in zip(self.encoder.signature.outputs, outputs, strict=True):
            result[name] = output
        return result

    def _past(self, cache: Any, part: str, batch: int) -> dict[str, Tensor]:
        if not isinstance(cache, DynamicCache):
            raise ExportError(f"A file's cache grows, and a {type(cache).__name__} does not. Use the default cache.")
        if cache.get_seq_length():
            return _named(layers_of(cache), part)
        shapes: Any = self.decoder.shapes
        own = (name for name in shapes if name.endswith((f".{part}key", f".{part}value")))
        return {name: torch.zeros(batch, shapes[name][1], 0, shapes[name][3]) for name in own}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(self.parameters, Example(args, kwargs))
        labels = given.pop("labels", None)
        result = self._decode(given, labels) if self.encoder else self._continue(given)
        result["logits"] = result["logits"].to(self.model.device)
        if given.get("use_cache") is False:
            del result["cache"]  # The loop would hand it back together with the whole text.
        if labels is not None:
            logits, targets = (result["logits"], labels) if self.encoder else (result["logits"][:, :-1], labels[:, 1:])
            result["loss"] = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        output = (Seq2SeqLMOutput if self.encoder else CausalLMOutputWithPast)(**result)
        return output.to_tuple() if given.get("return_dict") is False else output

    def _continue(self, given: dict[str, Any]) -> dict[str, Any]:
        ids, cache = given.pop("input_ids", None), given.pop("cache", None)
        mask, positions = given.pop("attention_mask", None), given.pop("position_ids", None)
        _refuse_others(given)
        ids, cache = _ids(ids, "input_ids"), DynamicCache() if cache is None else cache
        inputs, (batch, new), past = self._past(cache, "", len(ids)), ids.shape, cache.get_seq_length()
        inputs["attention_mask"] = ids.new_ones(batch, past + new) if mask is None else _ids(mask, "attention_mask")
        positions = torch.arange(past, past + new)[None] if positions is None else _ids(positions, "position_ids")
        outputs = self.decoder.by_name({"input_ids": ids, "position_ids": positions.expand(batch, new), **inputs})
        return {"logits": outputs["logits"], "cache": filled(cache, _present(outputs, ""))}

    def _decode(self, given: dict[str, Any], labels: Tensor | None) -> dict[str, Any]:
        source, mask = given.pop(self.model.main_input_name, None), given.pop("attention_mask", None)
        ids, cache, encoded = (given.pop(name, None) for name in ("decoder_input_ids", "cache", "encoder_outputs"))
        _refuse_others(given)
        if ids is None and labels is not None:
            shifted = labels[:, :-1].masked_fill(labels[:, :-1] < 0, self.model.config.pad_token_id or 0)
            ids = F.pad(shifted, (1, 0), value=self.model.config.decoder_start_token_id)
        ids = _ids(ids, "decoder_input_ids")
        encoded = self.encode(source, attention_mask=mask) if encoded is None else encoded
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if cache is None else cache
        if not (cross := _present(encoded, "encoder.") if isinstance(encoded, dict) else []):
            raise ExportError("encoder_outputs must come from this model's own get_encoder(). Pass its inputs instead.")
        inputs = {"input_ids": ids, **self._past(cache.self_attention_cache, "decoder.", len(ids))}
        full = ids.new_ones(len(ids), cross[0]["key"].shape[2])
        inputs["encoder_attention_mask"] = full if mask is None else _ids(mask, "attention_mask")
        outputs = self.decoder.by_name(inputs | _named(cross, "encoder."))
        filled(cache.self_attention_cache, _present(outputs, "decoder."))
        filled(cache.cross_attention_cache, cross)
        return {"logits": outputs["logits"], "cache": cache, "encoder_last_hidden_state": encoded["last_hidden_state"]}


class GeneratingModel:
    """What `qat.load` gives for a file that was exported with `generate=True`.

    `generate` and a call take what the transformers model's do. `decoder` and `encoder` are the bare files.
    """

    def __init__(self, decoder: LoadedModel, encoder: LoadedModel | None) -> None:
        assert decoder.generation is not None
        self.decoder, self.encoder, self.model = decoder, encoder, weightless_model(decoder.generation)
        self.config, self.generation_config = self.model.config, self.model.generation_config
        self._installed = ExitStack()
        self._installed.enter_context(Files(self.model, decoder, encoder).in_place_of_layers())
        self._installed.enter_context(suppressing_by_index(self.model))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        # torch's idle threads spin after each op on the logits, and take the cores from the runtime's.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return self.model.generate(*args, **kwargs)
        finally:
            torch.set_num_threads(threads)

    def get_encoder(self) -> Any:
        return self.model.get_encoder()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)
