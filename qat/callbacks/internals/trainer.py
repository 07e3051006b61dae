"""Small wrappers around the private parts of Lightning's Trainer and loggers that have no public equivalent."""

import functools
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger


def uses_distributed_sampler(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def batches_done(trainer: Trainer) -> int:
    """How many batches of the current epoch are done, including those before a resume."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]


def batch_for_step(trainer: Trainer, batch: Any) -> Any:
    """A loader's batch after the precision plugin and the transfer hooks, as `training_step` gets it."""
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch)


def attach(trainer: Trainer, module: LightningModule, datamodule: LightningDataModule | None) -> None:
    """Connects the three as a fit does, so that `batch_for_step` and `self.optimizers()` work without one."""
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=datamodule)


def _own_loaders(source: Any) -> Any:
    return type(source).dataloader(source)


def validation_loaders(trainer: Trainer) -> Any:
    """The fit's validation loaders as the user gave them. `trainer.val_dataloaders` has new samplers, or is unset."""
    return _own_loaders(trainer.fit_loop.epoch_loop.val_loop._data_source)


def _rebuilt(source: Any, rebuild: Callable[[Any], Any]) -> Any:
    return rebuild(_own_loaders(source))


def rebuild_training_loaders(trainer: Trainer, rebuild: Callable[[Any], Any]) -> None:
    """Whenever Lightning asks for the loaders, it gets what `rebuild` makes of them."""
    source = trainer.fit_loop._data_source
    vars(source)["dataloader"] = functools.partial(_rebuilt, source, rebuild)


def rebuild_evaluation_loaders(trainer: Trainer, rebuild: Callable[[Any], Any]) -> None:
    """The same for validation and testing."""
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        vars(loop._data_source)["dataloader"] = functools.partial(_rebuilt, loop._data_source, rebuild)


def only_note_sigterm(trainer: Trainer) -> None:
    """Makes SIGTERM only set a flag. Lightning's handler broadcasts, which can pair with an unrelated collective."""
    signal.signal(signal.SIGTERM, lambda *_: setattr(trainer._signal_connector, "received_sigterm", True))


def current_metric_names(trainer: Trainer) -> set[str]:
    """The metric names of the running loop alone. `callback_metrics` mixes training and validation."""
    return set(trainer._logger_connector.metrics["callback"])


def unsynced_metrics(trainer: Trainer) -> Iterator[tuple[str, str, float]]:
    """Yields (name, reduction, weight) for each metric that was logged without `sync_dist`.

    The reduction is `mean`, `sum`, `max` or `min`. The weight is the number of samples in a mean, and otherwise 1.
    """
    results: Any = trainer._results
    for logged in results.values():
        if logged.is_tensor and not logged.meta.sync.should:
            name = results._forked_name(logged, on_step=False)[1]
            others = (each for each in ("sum", "max", "min") if getattr(logged.meta, f"is_{each}_reduction"))
            reduction = next(others, "mean")
            yield name, reduction, float(logged.cumulated_batch_size) if reduction == "mean" else 1.0


def metric_directions(trainer: Trainer) -> dict[str, bool]:
    """For each logged torchmetrics object that says so: whether higher is better."""
    results: Any = trainer._results
    objects = (logged for logged in results.values() if not logged.is_tensor)
    found = {results._forked_name(each, on_step=False)[1]: each.value.higher_is_better for each in objects}
    return {name: higher for name, higher in found.items() if higher is not None}


def forget_metric_objects(module: LightningModule) -> None:
    """Lightning knows a module's torchmetrics by their ids, which a copy of the module does not share."""
    module._metric_attributes = None


def read_sharded_checkpoint(folder: Path) -> dict[str, Any]:
    """Reads a checkpoint folder. This unpickles, so the folder must be trusted."""
    return _load_distributed_checkpoint(folder)


def start_process_group(trainer: Trainer) -> None:
    """Starts the process group before a module exists. The public `setup_environment` needs one under FSDP2."""
    for name in ("setup_distributed", "_setup_distributed"):
        if hasattr(trainer.strategy, name):
            return getattr(trainer.strategy, name)()


def drop_wandb_option(logger: WandbLogger, name: str) -> None:
    logger._wandb_init.pop(name, None)


def has_started(logger: WandbLogger) -> bool:
    """Whether the W&B run exists. Reading `logger.experiment` to find out would start it."""
    return logger._experiment is not None
