"""The models of the inference benchmark: pretrained and with real samples if there is data, and random otherwise."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

IMAGE_MODELS = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "MobileNetV3-Small": "mobilenetv3_small_100.lamb_in1k",
    "MobileNetV3-Large": "mobilenetv3_large_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ViT-Tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
TEXT_MODELS = {
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
}
TRANSFORMERS = ("ViT-Tiny", *TEXT_MODELS)
CALIBRATION, SCORED, TOKENS = 32, 300, 64


class Entry(NamedTuple):
    model: nn.Module
    calibration: Tensor
    scored: Tensor
    #: From the outputs on `scored` to a percentage. None with random weights.
    score: Callable[[Tensor], float] | None


class OnIds(nn.Module):
    """One tensor in and one out, as the peers' tracers need: the logits, or the mean of the tokens' states."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        mask = (ids != 0).long()
        output = self.model(ids, attention_mask=mask)[0]
        return output if output.dim() == 2 else (output * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _top_1(labels: list[int]) -> Callable[[Tensor], float]:
    return lambda logits: 100 * float((logits.argmax(1) == torch.tensor(labels[CALIBRATION:])).float().mean())


def _images(name: str, folder: Path | None) -> Entry:
    model = timm.create_model(IMAGE_MODELS[name], pretrained=folder is not None)
    if folder is None:
        torch.optim.swa_utils.update_bn([x := torch.randn(CALIBRATION, 3, 224, 224)], model)
        return Entry(model.eval(), x, x, None)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(folder.glob("*.jpg"))
    files = [files[index] for index in torch.randperm(len(files))[: CALIBRATION + SCORED]]
    x = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
    return Entry(model.eval(), x[:CALIBRATION], x[CALIBRATION:], _top_1([int(file.stem) for file in files]))


def _sentences(name: str, table: Path | None) -> Entry:
    kind = transformers.AutoModelForSequenceClassification if name == "DistilBERT" else transformers.AutoModel
    if table is None:
        small = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        model = kind.from_config(transformers.DistilBertConfig() if name == "DistilBERT" else small)
        return Entry(OnIds(model).eval(), x := torch.randint(1, 1000, (CALIBRATION, TOKENS)), x, None)
    texts, labels = zip(
        *(row.split("\t") for row in table.read_text().splitlines()[: CALIBRATION + SCORED]), strict=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODELS[name])
    ids = tokenizer(
        list(texts), padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt"
    ).input_ids
    model, scored = OnIds(kind.from_pretrained(TEXT_MODELS[name])).eval(), ids[CALIBRATION:]

    def cosine(embeddings: Tensor) -> float:
        return 100 * float(torch.cosine_similarity(embeddings, expected).mean())

    expected = model(scored) if name == "MiniLM" else None
    return Entry(model, ids[:CALIBRATION], scored, cosine if name == "MiniLM" else _top_1(list(map(int, labels))))


def load(name: str, images: Path | None, sentences: Path | None) -> Entry:
    torch.manual_seed(0)
    return _images(name, images) if name in IMAGE_MODELS else _sentences(name, sentences)
