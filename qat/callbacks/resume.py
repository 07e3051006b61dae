"""Callbacks that let a killed run resume exactly, and that keep the previous checkpoint if a save is cut short."""

import functools
import threading
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn

from qat.callbacks.data import loaders
from qat.callbacks.internals import trainer as internals
from qat.support.errors import CheckpointError, ConfigError, first_line
from qat.support.files import replacing


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint beside its destination, and then renames it.

    Lightning writes to the system's temporary folder and then copies, and a kill can cut that copy short.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        try:
            with replacing(Path(path)) as scratch, scratch.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            raise CheckpointError(
                f"{path} could not be written ({first_line(error)}). The earlier one stays. Make room and resume."
            ) from error


class Resumable(Callback):
    """A Lightning callback that makes a resumed run end with the same bits as an uninterrupted one.

    Data order, augmentation and dropout then depend only on the seed, the position in the run and the rank. On another
    number of ranks the global batch stays the same. Validation counts each sample once. This holds for a plain
    `DataLoader` over an indexed data set; other loaders are left as they are.

    Args:
        seed: Seeds data order, augmentation and dropout. The default is the checkpoint's seed, or 0 in a new run.

    Example:
        >>> trainer = L.Trainer(max_epochs=6, callbacks=[qat.Resumable(seed=0), qat.QuantizationAwareTraining()])
        >>> trainer.fit(module, datamodule, ckpt_path="last.ckpt")
    """

    def __init__(self, seed: int | None = None) -> None:
        self.given_seed, self.seed = seed, seed or 0
        self._forget()

    def _forget(self) -> None:
        #: The samples in one batch over all ranks, and the loader's batch size that this came from.
        self.global_batch: int | None = None
        self.batch_size: int | None = None
        self.in_mid_epoch = self._resuming = False

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("seed", "global_batch", "batch_size", "in_mid_epoch")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({name: state_dict[name] for name in self.state_dict() if name in state_dict})
        if self.given_seed is not None:
            self.seed = self.given_seed
        self._resuming = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._forget()
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        internals.rebuild_training_loaders(trainer, functools.partial(self._for_training, trainer))
        if trainer.world_size > 1:
            internals.rebuild_evaluation_loaders(trainer, functools.partial(self._for_evaluation, trainer))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1 and threading.current_thread() is threading.main_thread():
            internals.only_note_sigterm(trainer)

    def _for_training(self, trainer: Trainer, loader: Any) -> Any:
        if not loaders.is_plain(loader):
            if not hasattr(loader, "state_dict"):
                rank_zero_warn(
                    "This training loader cannot resume in mid-epoch, and will start the epoch's data again. Use "
                    "a plain DataLoader over an indexed data set, or torchdata's StatefulDataLoader."
                )
            return loader
        sharding = loaders.Sharding.of(trainer)
        global_batch = self._global_batch(loader.batch_sampler.batch_size, loaders.order_of(loader, sharding).stride)

        def position() -> tuple[int, int]:
            return trainer.current_epoch, internals.batches_done(trainer)

        return loaders.for_training(loader, sharding, global_batch, self.seed, position)

    def _global_batch(self, batch_size: int, ranks: int) -> int:
        """The batch size over all ranks. It changes with the loader's batch size, not with the number of ranks."""
        before, resuming = self.global_batch, self._resuming
        if before is None or (resuming and batch_size * ranks == before):
            self.global_batch = batch_size * ranks
        else:
            self.global_batch = max(before * batch_size // (self.batch_size or batch_size), 1)
        if resuming and self.in_mid_epoch and self.global_batch != before:
            raise ConfigError(
                f"The checkpoint is from the middle of an epoch with batch_size={self.batch_size}, so it cannot carry "
                f"on with {batch_size}. Keep the batch size until the epoch ends."
            )
        self.batch_size, self._resuming = batch_size, False
        return self.global_batch

    def _for_evaluation(self, trainer: Trainer, data: Any) -> Any:
        rebuild = functools.partial(loaders.for_evaluation, sharding=loaders.Sharding.of(trainer))
        return loaders.each_plain(data, rebuild)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.in_mid_epoch = not trainer.is_last_batch and batch_idx + 1 < trainer.num_training_batches
        seed = loaders.derived_seed(self.seed, trainer.current_epoch, batch_idx, trainer.global_rank, 1)
        loaders.seed_host(seed)
        if pl_module.device.type != "cpu":
            torch.manual_seed(seed)


class LastCheckpoint(Checkpoint):
    """Keeps one file up to date: after each epoch, every so many steps, and on SIGTERM in a single process."""

    def __init__(self, path: Path, every_n_steps: int) -> None:
        self.path, self.every_n_steps = path, every_n_steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_before = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Ranks get a signal at different steps, and saving is a collective.
        terminating = trainer.received_sigterm and trainer.world_size == 1
        due = trainer.global_step // self.every_n_steps > self._step_before // self.every_n_steps
        if trainer.global_step > self._step_before and not trainer.is_last_batch and (due or terminating):
            trainer.save_checkpoint(self.path, weights_only=False)
        self._step_before = trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
