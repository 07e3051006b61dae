"""A classifier with 4-bit weights, trained through the callback with the default aids and with each changed.

It learns from the float model alone, on the photos that are not scored.
"""

import argparse
import copy
import logging
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import scoring
import torch
from timing import compile_early, machine
from torch import Tensor, nn

import qat

#: The run is one epoch, so this is its first step.
AT_ONCE = 1e-3
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-reestimation": {"reestimate_bn": False},
    "frozen-oscillations": {"freeze_oscillations": True},
    "frozen-bn": {"freeze_bn_at": 0},
    "frozen-bn-and-ranges": {"freeze_bn_at": 0, "freeze_observers_at": AT_ONCE},
}


class Student(L.LightningModule):
    def __init__(self, model: nn.Module, rate: float) -> None:
        super().__init__()
        self.model, self.rate = model, rate

    def training_step(self, x: Tensor) -> Tensor:
        return self.model(x).sum()  # With `distill=1`, the teacher's loss takes the place of this one.

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.Adam(self.parameters(), self.rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=scoring.IMAGE_MODELS)
    parser.add_argument(
        "--images", type=Path, required=True, help="ImageNet photos, named after their classes' indices"
    )
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rate", type=float, default=3e-5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    compile_early()
    subject = scoring.classifier(options.model, options.images, unscored=250)
    example, photos = subject.calibration[0][:1], torch.cat(subject.training)
    calibrated = qat.prepare(subject.model, qat.QConfig.static(weight_bits=4), example)
    qat.calibrate(calibrated, subject.calibration)
    print(f"{machine()}\n\n| calibration | {subject.score(calibrated.eval())} |", flush=True)
    for variant in options.variants:
        model = copy.deepcopy(calibrated).train()
        callback = qat.QuantizationAwareTraining(
            distill=1, modules="model", example_inputs=example, **VARIANTS[variant]
        )
        sampler = torch.utils.data.RandomSampler(photos, num_samples=options.steps * options.batch)
        silent = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = L.Trainer(max_epochs=1, callbacks=[callback], enable_model_summary=False, **silent)
        torch.manual_seed(0)
        trainer.fit(Student(model, options.rate), torch.utils.data.DataLoader(photos, options.batch, sampler=sampler))
        print(f"| {variant} | {subject.score(model.eval())} |", flush=True)


if __name__ == "__main__":
    main()
