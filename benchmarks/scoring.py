"""Pretrained models with real samples, and what a quantized copy of one loses against float."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from pretrained import IMAGE_MODELS
from torch import Tensor, nn

LANGUAGE_MODELS = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M", "distilgpt2": "distilbert/distilgpt2"}
CALIBRATION_IMAGES, CALIBRATION_BLOCKS, SCORED_BLOCKS, TOKENS = 128, 32, 8, 128


class Subject(NamedTuple):
    model: nn.Module
    calibration: list[Tensor]
    #: More samples, none of which is scored.
    training: list[Tensor]
    #: From a function of the inputs to the cells of a table's row.
    score: Callable[[Callable[[Tensor], Tensor]], str]


def _divergence(logits: Tensor, expected: Tensor) -> float:
    return float(F.kl_div(logits.log_softmax(1), expected.log_softmax(1), reduction="batchmean", log_target=True))


@torch.no_grad()
def classifier(name: str, folder: Path, unscored: int = CALIBRATION_IMAGES) -> Subject:
    """Each file is named after its class's index."""
    import timm

    model = timm.create_model(IMAGE_MODELS[name], pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(folder.glob("*.jpg"))
    files = [files[index] for index in torch.randperm(len(files), generator=torch.Generator().manual_seed(0))]
    x = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
    scored, labels = x[unscored:].split(4), torch.tensor([int(file.stem) for file in files[unscored:]])
    expected = torch.cat(list(map(model, scored)))

    @torch.no_grad()
    def score(run: Callable[[Tensor], Tensor]) -> str:
        logits = torch.cat(list(map(run, scored)))
        right, before = (100 * float((each.argmax(1) == labels).float().mean()) for each in (logits, expected))
        same = 100 * float((logits.argmax(1) == expected.argmax(1)).float().mean())
        return f"{before - right:.1f} points | {same:.1f}% | {_divergence(logits, expected):.3f}"

    return Subject(model, list(x[:CALIBRATION_IMAGES].split(8)), list(x[:unscored].split(8)), score)


@torch.no_grad()
def language_model(name: str, training: Path, scored: list[Path]) -> Subject:
    """The files are plain text. Of a line with a tab, only what comes before that is read."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODELS[name], dtype=torch.float32).eval()
    model.config.use_cache = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODELS[name])

    def blocks(file: Path) -> Tensor:
        text = " ".join(line.partition("\t")[0] for line in file.read_text("utf-8").splitlines())
        ids = torch.tensor(tokenizer(" ".join(text.split()), verbose=False).input_ids)
        return ids[: len(ids) // TOKENS * TOKENS].view(-1, TOKENS)

    def predictions(run: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        return torch.cat([run(some)["logits"][:, :-1].flatten(0, 1) for some in ids.split(4)])

    texts = [blocks(file)[:SCORED_BLOCKS] for file in scored]
    expected = [predictions(model, ids) for ids in texts]

    @torch.no_grad()
    def score(run: Callable[[Tensor], Tensor]) -> str:
        cells = []
        for ids, before in zip(texts, expected, strict=True):
            logits, labels = predictions(run, ids), ids[:, 1:].flatten()
            rise = math.expm1(F.cross_entropy(logits, labels) - F.cross_entropy(before, labels))
            cells.append(f"{rise:+.1%} | {_divergence(logits, before):.3f}")
        return " | ".join(cells)

    ids = blocks(training)
    return Subject(model, list(ids[:CALIBRATION_BLOCKS].split(4)), list(ids.split(2)), score)
