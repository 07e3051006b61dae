"""Detectors, shipped whole: mAP on generated shapes after QAT, and DETR's boxes on photos beside the float model's."""

import argparse
import functools
import random
from pathlib import Path
from tempfile import gettempdir

import lightning as L
import shapes
import torch
from torchvision.ops import box_iou
from torchvision.transforms.functional import to_tensor

import qat
from qat.tasks.coco import Coco
from qat.tasks.detection import Detection, torchvision_detector
from qat.tasks.readers.images import read_image

#: Each with its options and its learning rate in float.
MODELS = {
    "ssdlite320_mobilenet_v3_large": ({}, 2e-3),
    "fasterrcnn_mobilenet_v3_large_320_fpn": ({"min_size": 160, "max_size": 256, "box_batch_size_per_image": 32}, 7e-4),
}
_FLOAT_STEPS, _BATCH = 500, 6


def train_in_float(model: torch.nn.Module, learning_rate: float) -> None:
    optimizer, chance = torch.optim.AdamW(model.train().parameters()), random.Random(1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, _FLOAT_STEPS, pct_start=0.1)
    for _ in range(_FLOAT_STEPS):
        images, targets = [], []
        for image, found in (shapes.picture(chance) for _ in range(_BATCH)):
            boxes = torch.tensor([[x, y, x + width, y + height] for _, (x, y, width, height) in found])
            images.append(to_tensor(image))
            targets.append({"boxes": boxes.float(), "labels": torch.tensor([label for label, _ in found])})
        sum(model(images, targets).values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def on_shapes(name: str, folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    (options, learning_rate), weights = MODELS[name], folder / f"{name}.pt"
    model = torchvision_detector(name, len(shapes.CLASSES) + 1, False, options).to(memory_format=torch.channels_last)
    if not weights.exists():
        train_in_float(model, learning_rate)
        torch.save(model.state_dict(), weights)
    model.load_state_dict(torch.load(weights))
    files = (shapes.write(folder, split, count) for split, count in (("train", steps * _BATCH), ("val", 100)))
    data = Coco(*map(str, files), batch_size=_BATCH)
    data.setup("fit")
    module = Detection(model, functools.partial(torch.optim.AdamW, lr=2e-6))
    training = qat.QuantizationAwareTraining(example_inputs=data.example(), calibration_steps=4, freeze_bn_at=0)
    export = qat.Int8Export(folder / name, runtimes="onnxruntime")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    L.Trainer(max_epochs=1, callbacks=[training, export], gradient_clip_val=5, **quiet).fit(module, data)
    print(name, export.report, sep="\n", flush=True)


@torch.no_grad()
def detr_on(photos: list[Path], file: Path) -> None:
    """A box counts as found if the file has one of its label with an IoU of 0.8 and a score of 0.5."""
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    name, overlaps = "facebook/detr-resnet-50", []
    processor, plain = (
        AutoImageProcessor.from_pretrained(name),
        AutoModelForObjectDetection.from_pretrained(name).eval(),
    )
    if not file.exists():
        qat.quantize(plain, photos[::2], file, runtimes="onnxruntime")
    loaded = qat.load(file)
    for photo in photos[1::2]:
        inputs = processor([read_image(photo)], return_tensors="pt")
        (expected,) = processor.post_process_object_detection(plain(**inputs), threshold=0.9)
        (got,) = processor.post_process_object_detection(loaded(**inputs), threshold=0.5)
        same = box_iou(expected["boxes"], got["boxes"]) * (expected["labels"][:, None] == got["labels"])
        overlaps += [max(row.tolist(), default=0.0) for row in same]
    print(f"DETR: {sum(each >= 0.8 for each in overlaps)} of {len(overlaps)} boxes with a float score of 0.9 are found")
    print(f"Their mean IoU is {sum(overlaps) / len(overlaps):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="or `detr`")
    parser.add_argument("--files", type=Path, default=Path(gettempdir(), "qat_detection"), help="they are reused")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--photos", type=Path, help="for DETR: it calibrates on every other one, and runs on the rest")
    options = parser.parse_args()
    options.files.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        if name == "detr":
            detr_on(sorted(options.photos.iterdir()), options.files / "detr" / "model.onnx")
        else:
            on_shapes(name, options.files, options.steps)


if __name__ == "__main__":
    main()
