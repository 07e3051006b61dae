"""Builds the data module, and uses it only as Lightning would: with a trainer, and once the ranks have met."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader

from qat.callbacks.data.batches import sampled_batches
from qat.callbacks.data.loaders import Sharding
from qat.callbacks.internals import trainer as internals
from qat.callbacks.validation import lightnings_own
from qat.cli.build import targets
from qat.cli.build.experiment import Experiment
from qat.cli.config import stored
from qat.cli.config.schema import Config
from qat.exporting.destination import read_report
from qat.exporting.formats import format_of
from qat.support.distributed import ALONE, Ranks
from qat.support.errors import ConfigError, DataError
from qat.support.examples import Example
from qat.support.overriding import overriding
from qat.support.preserve import keeping_random_state
from qat.support.pytree import map_tensors
from qat.tasks.classification import split_batch
from qat.tasks.data import SplitData

#: What a data module may tell a model's constructor.
FACTS = ("num_classes", "in_channels")


def build_data(config: Config, checkpoint: dict[str, Any], path: Path | None) -> LightningDataModule | None:
    """With a checkpoint of `qat train`, a built-in data module gets that run's classes and split.

    It also seeds, so that a split that `setup` draws is the same in every command and on any number of ranks.
    """
    seed_everything(config.seed, verbose=False)
    if not config.data:
        return None
    data = targets.build("data", config.data, {"fixed_sizes": format_of(f"model.{config.file_format}").fixes_sizes})
    seed_everything(config.seed, verbose=False)
    if not isinstance(data, LightningDataModule):
        raise ConfigError(f"data._target_ gives a {type(data).__name__}. It must give a LightningDataModule.")
    run = checkpoint.get(stored.CHECKPOINT_KEY)
    if isinstance(data, SplitData) and run and path:
        state = checkpoint.get(type(data).__qualname__)
        if state is None and (run["config"].get("data") or {}).get("_target_") == config.data["_target_"]:
            # Older runs have their classes only in the export's report.
            report = read_report(path.resolve().parent.parent / "export" / "report") or {}
            state = {"version": 1, "classes": report.get("classes"), "num_classes": run["facts"].get("num_classes")}
        if state is not None:
            data.load_state_dict(state)
    return data


def facts_of(data: LightningDataModule | None) -> dict[str, Any]:
    """The values of `FACTS` that the data module knows."""
    return {name: int(getattr(data, name)) for name in FACTS if getattr(data, name, None)}


def model_needs_facts(config: Config) -> bool:
    parameters = targets.parameters_of("model", config.model)
    return any(name in parameters and name not in config.model for name in FACTS)


def set_up(data: LightningDataModule, trainer: Trainer) -> None:
    """What Lightning does at the start of a fit, for a model that cannot be built before its data is known."""
    trainer.accelerator.setup_device(trainer.strategy.root_device)
    internals.start_process_group(trainer)
    data.trainer, trainer.datamodule, trainer.state.fn = trainer, data, TrainerFn.FITTING  # type: ignore[attr-defined]
    prepares = trainer.local_rank == 0 if data.prepare_data_per_node else trainer.is_global_zero
    ranks = Ranks.all() if trainer.world_size > 1 else ALONE
    ranks.on_each(lambda: data.prepare_data() if prepares else None)
    data.setup(stage=TrainerFn.FITTING)


def already_set_up(data: LightningDataModule) -> Any:
    """Keeps the fit from doing again what `set_up` has done."""
    return overriding(data, **lightnings_own(data, LightningDataModule, "prepare_data", "setup"))


@contextmanager
def group_of_one() -> Iterator[None]:
    """Code that was written for several ranks, such as a `DistributedSampler`, needs a process group to run alone."""
    if dist.is_initialized() or sys.platform not in ("linux", "darwin"):
        yield
        return
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def training_batches(loaders: Any) -> Iterator[Any]:
    """Batches of the training data, as the loaders give them. Plain loaders start no workers for this."""
    found = False
    for batch in sampled_batches(loaders, Sharding()) or ():
        if batch is not None:
            found = True
            yield batch
    if not found:
        combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders, "max_size_cycle")
        yield from (batch for batch, _, _ in combined if batch is not None)


def example_for(experiment: Experiment, data: LightningDataModule | None) -> Example | None:
    """One sample of the training data, or None if the module brings its own example."""
    if experiment.module.example_input_array is not None:
        return None
    if data is None:
        raise ConfigError("With data=none, the LightningModule needs an example_input_array.")
    if isinstance(data, SplitData) and (own := data.example()) is not None:
        return own
    with keeping_random_state(experiment.module):
        if (batch := next(training_batches(data.train_dataloader()), None)) is None:
            raise DataError("The training data is empty, or smaller than one batch. Lower data.batch_size.")
        batch = internals.batch_for_step(experiment.module.trainer, batch)
    if experiment.model is not experiment.module or isinstance(batch, Mapping):
        example = split_batch(batch)[0]
    else:
        example = Example((batch[0] if isinstance(batch, tuple | list) else batch,), {})
    return map_tensors(lambda x: (x[:1] if x.dim() else x).to("cpu", copy=True), example)


class OnceDataIsSetUp(Callback):
    """Runs an action right after the data module's `setup`, which is when Lightning calls a callback's."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.action()
