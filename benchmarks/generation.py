"""Tokens per second of the int8 files beside float files of the same graph, both with a KV cache in ONNX Runtime."""

import argparse
import functools
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import torch
from timing import interleaved_seconds, machine
from transformers import LogitsProcessorList, logging

import qat
from qat.config.limits import Limits
from qat.engine.simulation.simulation import simulation_of
from qat.exporting.pipeline import Export, Interface
from qat.exporting.write import write_candidate
from qat.pretrained.models import by_name
from qat.pretrained.preprocessing import with_own_answers
from qat.pretrained.samples import Reading, read_samples

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small", "openai/whisper-tiny"]
_TOKENS = 48


def write_files(model: Any, source: Path, folder: Path) -> None:
    """Without their check, which `qat.quantize` would add."""
    samples = read_samples(source, model, Reading(calibration_samples=8 if source.is_dir() else 64), False, 0)
    calls = [with_own_answers(model, call) for call in (samples.one, *samples.calibration)]
    qat.calibrate(qat.prepare(model, None, calls[0]), calls[1:])
    for kind in ("int8", "float"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for part in Export(model, "", calls[0], Limits(), interface=Interface(generate=True)).parts(Path("model.onnx")):
        candidate = write_candidate(
            part.network, simulation_of(model), part.example, folder / "int8" / part.name, part.axes
        )
        candidate.writer.write_float(folder / "float" / part.name)
    torch.save((model.state_dict(), dict(calls[0].kwargs)), folder / "state.pt")


def tokens_of(model: Any, prompt: dict[str, Any], count: int = _TOKENS) -> torch.Tensor:
    """All the tokens, with those that Whisper puts in front."""
    seen = []
    inputs = {name: x for name, x in prompt.items() if name != "decoder_input_ids"}
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "use_cache": True}
    settings |= {"language": "en"} if "input_features" in inputs else {}
    model.generate(
        **inputs, **settings, logits_processor=LogitsProcessorList([lambda ids, scores: seen.append(ids) or scores])
    )
    return seen[-1]


def share_followed(model: Any, file: Any, prompt: dict[str, Any]) -> float:
    """How often the file and the simulation pick the same next token, along the file's own text."""
    text = tokens_of(file, prompt)
    call = {**prompt, "decoder_input_ids": text} if "decoder_input_ids" in prompt else {"input_ids": text}
    return float((model(**call).logits.argmax(-1) == file(**call).logits.argmax(-1))[:, -_TOKENS:].float().mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=Path, required=True, help="a file with a text on each line")
    parser.add_argument("--sounds", type=Path, help="a folder of speech, for Whisper")
    parser.add_argument("--files", type=Path, default=Path(gettempdir(), "qat_generation"), help="they are reused")
    options = parser.parse_args()
    logging.set_verbosity_error()
    print(f"{machine()}; batch 1, {_TOKENS} new tokens\n")
    print("| model | float | int8 | ratio | after the first token | same next token as the simulation |")
    print("|" + " --- |" * 6)
    for name in options.models:
        model, folder = by_name(name).eval(), options.files / Path(name).name
        model.config.use_cache = False
        if not (folder / "state.pt").exists():
            write_files(model, options.texts if model.main_input_name == "input_ids" else options.sounds, folder)
        state, prompt = torch.load(folder / "state.pt")
        files = {kind: qat.load(folder / kind / "model.onnx") for kind in ("float", "int8")}
        runs = {
            (k, n): functools.partial(tokens_of, file, prompt, n) for k, file in files.items() for n in (1, _TOKENS)
        }
        seconds = interleaved_seconds(runs, rounds=3, warmup=1, repeats=2)
        plain, int8 = (_TOKENS / seconds[kind, _TOKENS] for kind in files)
        later = [seconds[kind, _TOKENS] - seconds[kind, 1] for kind in files]
        followed = share_followed(qat.restore(model, state).eval(), files["int8"], prompt)
        cells = f"{plain:.1f} | {int8:.1f} | {int8 / plain:.2f}x | {later[0] / later[1]:.2f}x | {followed:.0%}"
        print(f"| {Path(name).name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
