"""Scores a copy of a LightningModule with its own validation code, on the devices and the ranks that trained it."""

import copy
import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from types import MethodType
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torchmetrics import Metric

from qat.callbacks.data import loaders
from qat.callbacks.internals import trainer as internals
from qat.callbacks.scoring_trainer import Bar, LendingOptimizers, ScratchLogger, Tally, strategy_like
from qat.config.directions import higher_is_better
from qat.exporting.check.task import Scores, Task, float_and_simulated, in_float
from qat.support.distributed import ALONE, Ranks
from qat.support.errors import ConfigError, ExportError, QatError, first_line
from qat.support.overriding import overriding
from qat.support.quiet import quietly

#: The file runs on the CPU, on at most this many validation samples over all ranks.
MAX_SAMPLES = 10_000
#: These hooks have run already. Running them again could replace trained layers, or free data.
_SET_UP_HOOKS = ("prepare_data", "setup", "teardown")
#: The `metrics` from before quantization, with the number of `samples` that they are on. Checkpoints store this.
Original = list[dict[str, Any]]
_OTHER_DATA = "The score from before quantization is on other data ({:,} samples), so the model was not held to it."


def require_sample_limit(max_samples: int | None) -> None:
    if max_samples is not None and not (isinstance(max_samples, int) and max_samples >= 1):
        raise ConfigError(f"max_samples={max_samples!r} is not allowed. Use a whole number from 1 up, or None for all.")


def lightnings_own(instance: Any, base: type, *hooks: str) -> dict[str, Any]:
    """Lightning's default versions of these hooks, bound to the instance.

    Lightning then sees them as not overridden, and so makes no process group to wait for `prepare_data` in.
    """
    return {hook: MethodType(getattr(base, hook), instance) for hook in hooks}


def _directions_of_callbacks(trainer: Trainer) -> dict[str, bool]:
    """Their mode is `min` by default, and often left so by mistake. So that mode yields to the metric's name."""
    watching = (c for c in trainer.callbacks if isinstance(c, ModelCheckpoint | EarlyStopping))  # type: ignore[attr-defined]
    return {c.monitor: c.mode == "max" or bool(higher_is_better(c.monitor)) for c in watching if c.monitor}


class Validation:
    """Runs a module's validation loop. With many ranks, all must call it together, and all get the same scores.

    Args:
        data: The validation loaders, as the module or the data module gives them.
        datamodule: The data module, for its batch hooks.
        like: The trainer whose device, ranks, loader settings and optimizers carry over.
            Without one, this runs alone on the CPU.
    """

    def __init__(self, data: Any, datamodule: LightningDataModule | None, like: Trainer | None = None) -> None:
        self.data, self.datamodule, self.like = data, datamodule, like
        self.ranks = Ranks.all() if like is not None and like.world_size > 1 else ALONE
        self.sharding = loaders.Sharding.of(like) if like else loaders.Sharding()
        self.limit_batches: Any = like.limit_val_batches if like else 1.0
        self.fraction = 1.0
        #: Of the latest pass: the samples on all ranks, and the batches of the longest loader.
        self.samples = self.batches = 0
        #: By metric: whether higher is better, where torchmetrics or one of the trainer's callbacks says so.
        self.directions = _directions_of_callbacks(like) if like else {}

    def __call__(self, module: Any) -> dict[str, float]:
        for metric in module.modules():
            if isinstance(metric, Metric):
                metric.reset()
        internals.forget_metric_objects(module)
        tally = Tally()
        skipped = lightnings_own(module, LightningModule, *_SET_UP_HOOKS, "configure_model", "configure_callbacks")
        with quietly(), ExitStack() as shown, TemporaryDirectory() as scratch:
            trainer = self._trainer(ScratchLogger(scratch), [tally, Bar(shown)])
            try:
                with overriding(module, **skipped):
                    results = trainer.validate(module, datamodule=self._datamodule(), verbose=False)
            except QatError:
                raise
            except Exception as error:
                raise ExportError(
                    f"The module's validation code failed in the check, which runs it on a copy ({first_line(error)}). "
                    "Mend it, or export the checkpoint with qat.restore and qat.export."
                ) from error
        scores = {name: value for result in results for name, value in result.items()}
        self.directions.update(tally.directions)
        scores, self.samples, self.batches = tally.over(self.ranks, scores)
        return scores

    def _trainer(self, logger: ScratchLogger, callbacks: list[Any]) -> Trainer:
        return Trainer(
            strategy=strategy_like(self.like),
            devices=1,
            plugins=[LightningEnvironment()],
            logger=logger,
            callbacks=[LendingOptimizers(self.like.optimizers if self.like else []), *callbacks],
            enable_progress_bar=False,
            enable_checkpointing=False,
            inference_mode=False,
            limit_val_batches=self.limit_batches,
            use_distributed_sampler=self.sharding.automatic,
        )

    def _datamodule(self) -> LightningDataModule:
        rebatch = functools.partial(loaders.for_evaluation, sharding=self.sharding, fraction=self.fraction, once=True)
        data = loaders.each_plain(self.data, rebatch)
        datamodule = LightningDataModule() if self.datamodule is None else copy.copy(self.datamodule)
        skipped = lightnings_own(datamodule, LightningDataModule, *_SET_UP_HOOKS)
        vars(datamodule).update(skipped, val_dataloader=lambda: data)
        return datamodule

    def _reduced_to(self, max_samples: int) -> "Validation":
        """A copy that uses fewer samples, drawn from all over the data if the loaders allow. Run one pass first."""
        reduced, fraction = copy.copy(self), max_samples / self.samples
        takes_all = isinstance(self.limit_batches, float) and self.limit_batches == 1
        if takes_all and all(map(loaders.is_plain, loaders.flattened(self.data))):
            reduced.fraction = fraction
        else:
            reduced.limit_batches = max(math.floor(self.batches * fraction), 1)
        return reduced

    def score_original(self, model: nn.Module, max_samples: int | None) -> Original:
        """Scores a copy of the model as it is before quantization, on all the samples and on those of the check."""
        scores = in_float(self, model)
        found = [{"samples": self.samples, "metrics": scores}]
        if max_samples is not None and self.samples > max_samples:
            scores = in_float(reduced := self._reduced_to(max_samples), model)
            found.append({"samples": reduced.samples, "metrics": scores})
        return found

    def scores(self, model: nn.Module, original: Original) -> Scores:
        scores = float_and_simulated(self, model)
        same_data = [each["metrics"] for each in original if each["samples"] == self.samples]
        return {"original": same_data[0], **scores} if same_data else scores

    def task(
        self, max_samples: int | None, original: Original, make_copy: Callable[[], nn.Module] | None = None
    ) -> Callable[[Any], Task]:
        """Builds `Export.task`. `make_copy` makes the model to validate; the default is the CPU replica itself."""

        def set_up(replica: nn.Module) -> Task:
            model = make_copy() if make_copy else replica
            scores = self.scores(model, original)
            notes = [_OTHER_DATA.format(original[0]["samples"])] if original and "original" not in scores else []
            counts = {"samples": self.samples, "checked_samples": self.samples}
            if max_samples is None or self.samples <= max_samples:
                return Task(model, self, scores, counts, self.directions, notes)
            reduced = self._reduced_to(max_samples)
            reduced_scores = reduced.scores(model, original)
            validation = {**counts, "checked_samples": reduced.samples, "metrics": scores}
            return Task(model, reduced, reduced_scores, validation, self.directions, notes)

        return set_up
