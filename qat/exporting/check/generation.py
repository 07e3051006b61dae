"""Checks the files of a generating model together, in transformers' own loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from qat.exporting.agreement import Agreement
from qat.exporting.check import real_samples
from qat.exporting.check.evaluate_on_file import Serving
from qat.exporting.generation.parts import generating_model, prompts
from qat.exporting.generation.running import Files, GeneratingModel
from qat.exporting.generation.views import positions_of
from qat.exporting.open_file import OpenFile
from qat.support.examples import Example
from qat.support.pytree import tensors_in
from qat.support.quiet import quietly

_PROMPT_TOKENS, _NEW_TOKENS = 8, 8
#: The model's own settings could sample, search, or stop before there is anything to compare.
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "min_new_tokens": _NEW_TOKENS}


class _Counting(Files):
    samples = 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_first_step = kwargs.get("cache") is None or not kwargs["cache"].get_seq_length()
        result = super().forward(*args, **kwargs)
        self.samples += next(len(x) for x in tensors_in(result) if x.dim()) * is_first_step
        return result


class ServingGeneration(Serving):
    """Runs the decoder's file and the encoder's in place of the model. `example` is an ordinary call of that."""

    def __init__(self, files: list[OpenFile], network: str, replica: nn.Module, folder: Path, example: Example) -> None:
        super().__init__(files[-1], network, replica, folder)
        self.encoder, self.example = files[0] if len(files) > 1 else None, example

    def _runtimes(self) -> tuple[Any, Any]:
        if self.encoder is not None:
            self.encoder.switch_to(self.shipped.runtime_name)
        return self.shipped.runtime, self.encoder and self.encoder.runtime

    @contextmanager
    def _replacing(self, model: nn.Module) -> Iterator[None]:
        files = _Counting(generating_model(model.get_submodule(self.network)), *self._runtimes())
        with files.in_place_of_layers():
            yield
        self.samples += {self.shipped: files.samples}

    def _inputs(self) -> dict[str, Any]:
        view: Any = (self.encoder or self.shipped).network
        found = (view.inputs_in(call) for call in (*self.shipped.simulation.samples.calls, self.example))
        given = next(filter(None, found))
        if self.encoder is None:
            return dict(zip(given, prompts(given["input_ids"], given["attention_mask"], _PROMPT_TOKENS), strict=True))
        calls = (*real_samples.kept(self.encoder), view.call_like(self.example))
        return {name: x[:2] for name, x in next(filter(self.encoder.takes, calls)).kwargs.items()}

    def compare_whole(self, agreement: Agreement) -> dict[str, Any]:
        """Generates from the files. The simulation then gets the whole text at once, with no cache."""
        model, inputs = self.shipped.network.model, self._inputs()
        loaded = GeneratingModel(*self._runtimes())
        settings: Any = {
            **_GREEDY,
            "max_new_tokens": _NEW_TOKENS,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        with quietly():
            # Whisper's own method would also look for the language, and cut the result into segments.
            generated: Any = GenerationMixin.generate(loaded.model, **inputs, **settings)
        got, text = torch.stack(generated.logits, dim=1), generated.sequences[:, :-1]
        if self.encoder is None:
            mask = nn.functional.pad(inputs["attention_mask"], (0, got.shape[1] - 1), value=1)
            inputs = {"input_ids": text, "attention_mask": mask}
            inputs |= {"position_ids": positions_of(mask)} if self.shipped.network.takes_positions else {}
        else:
            inputs["decoder_input_ids"] = text
        simulated = model(**inputs, use_cache=False)[0][:, -got.shape[1] :]  # type: ignore[operator]
        with self.shipped.simulation.switched(fake_quant=False):
            plain = model(**inputs, use_cache=False)[0][:, -got.shape[1] :]  # type: ignore[operator]
        # A row's mean changes no probability, and in GPT-2 it would swamp the rest.
        got, simulated, plain = (x - x.mean(-1, keepdim=True) for x in (got, simulated, plain))
        agreement.add(got, simulated, plain, "generation")
        same = got.argmax(-1) == simulated.argmax(-1)
        return {"generation": {"tokens": same.numel(), "same_as_simulated": int(same.sum())}}
