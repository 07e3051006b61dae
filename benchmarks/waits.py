"""Everything else that users wait for, on a tiny model and on BERT-base, and with ten times the data."""

import argparse
import copy
import functools
import logging
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L
import numpy
import soundfile
import torch
from contest import build
from PIL import Image
from timing import interleaved_seconds, machine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import qat
from qat.tasks.audio import AudioFolder
from qat.tasks.image_folder import ImageFolder
from qat.tasks.models import SmallResNet
from qat.tasks.text import TextFiles

Rows = Iterator[tuple[str, float]]
BERT = "google-bert/bert-base-uncased"


def seconds(work: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def _python(*arguments: str) -> float:
    return seconds(subprocess.run, [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def _texts(file: Path, count: int) -> Path:
    file.write_text("text,label\n" + "".join(f"{'a fine film and more ' * 6}{i},{i % 2}\n" for i in range(count)))
    return file


@torch.no_grad()
def functions(folder: Path, large: bool) -> Rows:
    model, x = build("bert_base", 8, 0) if large else (SmallResNet(), torch.randn(64, 1, 8, 8))
    plain = copy.deepcopy(model.eval())
    yield "prepare", seconds(qat.prepare, model, None, x[:1])
    for count in (1, 10):
        yield f"calibrate, {count} batches of {len(x)}", seconds(qat.calibrate, model, [x] * count)
    step = interleaved_seconds({each: functools.partial(each, x) for each in (plain, model)}, 3, warmup=1)
    yield from (("a validation batch in float", step[plain]), ("the same, simulated", step[model]))
    yield "save a checkpoint", seconds(lambda: torch.save(model.state_dict(), folder / "model.pt"))
    yield "restore", seconds(qat.restore, plain, folder / "model.pt")
    yield "export, with its check", seconds(qat.export, model, folder / "model.onnx", x[:1])
    yield "load", seconds(qat.load, folder / "model.onnx")


def commands(folder: Path, large: bool) -> Rows:
    qat_command, run = functools.partial(_python, "-m", "qat.cli"), f"run_dir={folder / 'run'}"
    settings = []
    if large:
        settings = ["recipe=text", f"model.name={BERT}", f"data.train={_texts(folder / 'texts.csv', 40)}"]
        settings += ["data.batch_size=8", "trainer.max_epochs=1", "export.max_drop=null", "export.metric_tolerance=1"]
    else:
        yield "import qat", _python("-c", "import qat")
        yield "qat --help", qat_command("--help")
    yield "qat plan", qat_command("plan", *settings)
    yield "qat train", qat_command("train", run, *settings)
    yield "qat convert", qat_command("convert", run, f"output={folder / 'converted.onnx'}")
    yield "qat analyze", qat_command("analyze", run)


def loaders(folder: Path, large: bool) -> Rows:
    """Setting up, and one pass over the training data."""
    count, noise = 2000 if large else 200, numpy.random.default_rng(0)
    for i in range(count):
        (label := folder / "files" / str(i % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise.integers(255, size=(64, 64, 3), dtype="uint8")).save(label / f"{i}.jpg")
        soundfile.write(label / f"{i}.wav", noise.normal(0, 0.1, 8000), 16000)
    modules = {
        f"{count} images": ImageFolder(str(folder / "files"), image_size=64, num_workers=0),
        f"{count} sounds": AudioFolder(str(folder / "files")),
        f"{10 * count} texts": TextFiles(str(_texts(folder / "many.csv", 10 * count)), tokenizer=BERT),
    }
    for name, data in modules.items():
        yield name, seconds(lambda data=data: (data.setup("fit"), list(data.train_dataloader())))


class _Trained(L.LightningModule):
    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.model, self.example_input_array = model, x[:1]

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        return self.model(batch[0]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-4)


def callback_share(folder: Path, large: bool) -> Rows:
    """Lightning's profiler times each hook. The range update is in one of them, and a bare loop has that too."""
    model, x = build("resnet18", 16, 128) if large else (SmallResNet(), torch.randn(64, 1, 8, 8))
    steps, profiler = 20 if large else 200, L.pytorch.profilers.SimpleProfiler(folder, "profile")
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    callback = qat.QuantizationAwareTraining(calibration_steps=1)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], profiler=profiler, **quiet)
    trainer.fit(_Trained(model, x), DataLoader(TensorDataset(x.repeat(steps, 1, 1, 1)), len(x)))
    medians = {name: numpy.median(times) for name, times in profiler.recorded_durations.items() if len(times) >= steps}
    hooks = sum(time for name, time in medians.items() if "QuantizationAware" in name)
    update = interleaved_seconds({"": callback.simulation.range_updates.commit}, 50)[""]
    yield "a step under the callback", medians["run_training_batch"]
    yield "the callback's own part of that", hooks - update


def main() -> None:
    parts = {part.__name__: part for part in (functions, commands, loaders, callback_share)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(machine())
    for name in parser.parse_args().parts:
        for large in (False, True):
            with TemporaryDirectory() as folder:
                for label, taken in parts[name](Path(folder), large):
                    print(f"{name}, {'large' if large else 'small'}: {label}: {taken:.3g} s", flush=True)


if __name__ == "__main__":
    main()
