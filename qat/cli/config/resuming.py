"""What a resumed run may change. Everything else is refused before anything is written."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from qat.cli.config.job import is_under
from qat.cli.config.overrides import flattened
from qat.support.errors import ConfigError

#: They say where and how a run is carried out, and not what it learns.
CIRCUMSTANCES = (
    *("choices", "logger", "export", "checkpoint_every_n_steps", "compile"),
    *("trainer.devices", "trainer.num_nodes", "trainer.accelerator", "trainer.strategy", "trainer.enable_progress_bar"),
    *("data.root", "data.train", "data.val", "data.tokenizer", "data.num_workers", "data.download", "data.images"),
)
#: They can be set in an optimizer whose state has been loaded.
_OPTIMIZER_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")
#: Why each of these must stay as it is.
_FIXED = {
    "qconfig": "the checkpoint's ranges belong to its mapping",
    "optimizer": f"the optimizer's state is loaded, and only its {', '.join(_OPTIMIZER_SETTINGS)} can be set anew",
    "seed": "the data's order and split follow from it",
    "init_from": "the weights come from the run's own checkpoint",
    "model._target_": "the checkpoint is from another model",
    "model.pretrained": "the weights come from the run's own checkpoint",
    "data._target_": "the run was trained on other data",
    **dict.fromkeys(
        (
            "data.batch_size",
            "trainer.accumulate_grad_batches",
            "trainer.limit_train_batches",
            "trainer.overfit_batches",
        ),
        "it decides the steps in an epoch, which the learning-rate schedule counts in",
    ),
    "trainer.limit_val_batches": "best.ckpt was chosen on those batches",
    "schedule.float_share": "the start has been stored as schedule.quantize_at",
    "export.monitor": "best.ckpt was chosen by it",
    "export.mode": "best.ckpt was chosen by it",
}


def changed_keys(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    old, new = flattened(before), flattened(now)

    def is_empty(key: str) -> bool:
        return old.get(key) in (None, {}, []) and new.get(key) in (None, {}, [])

    return [key for key in {**old, **new} if old.get(key) != new.get(key) and not is_empty(key)]


def _refusal(key: str, reason: str) -> ConfigError:
    return ConfigError(
        f"{key} cannot change when a run resumes: {reason}. Leave it out, or start a new run with init_from=FILE."
    )


def require_resumable(changed: list[str], now: dict[str, Any], keeps_global_batch: bool) -> None:
    """Refuses changes that a resumed run cannot take.

    `keeps_global_batch` says that the batch size has changed only along with the number of ranks.
    """
    settable = [f"optimizer.{name}" for name in _OPTIMIZER_SETTINGS if name in now.get("optimizer", {})]
    free = [*settable, "data.flip", "data.smallest_crop"]
    if keeps_global_batch:
        free.append("data.batch_size")
    built_in_data = str((now.get("data") or {}).get("_target_")).startswith("qat.tasks.")
    for key in (key for key in changed if not is_under(key, *free)):
        for prefix, reason in _FIXED.items():
            if is_under(key, prefix):
                raise _refusal(key, reason)
        if built_in_data and is_under(key, "data") and not is_under(key, *CIRCUMSTANCES):
            raise _refusal(key, "the preprocessing and the split must stay those that the model was trained with")


def require_same_job(changed: list[str], swept: list[str]) -> None:
    """A sweep's jobs find their folders by number, so another list of values would mix up their runs."""
    for key in changed:
        if is_under(key, *swept):
            raise ConfigError(
                f"This job's folder holds a run with another {key}. Keep the sweep's values in their order, and add "
                "new ones at the end, or choose another run_dir."
            )


def require_own_optimizer_unchanged(changed: list[str]) -> None:
    """For the user's LightningModule or task, where any argument may be a learning rate."""
    for key in changed:
        if is_under(key, "model", "task", "optimizer"):
            raise _refusal(key, "your module sets up its own optimizer, whose stored state would undo the change")


class NewOptimizerSettings(Callback):
    """Sets the changed settings once Lightning has loaded the optimizer's state, which brings back the old ones."""

    def __init__(self, section: dict[str, Any], changed: list[str]) -> None:
        self.settings = {name: section[name] for name in _OPTIMIZER_SETTINGS if f"optimizer.{name}" in changed}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
            group.update(self.settings)
        if (lr := self.settings.get("lr")) is None:
            return
        for config in trainer.lr_scheduler_configs:
            scheduler: Any = config.scheduler
            scheduler.base_lrs = [lr] * len(scheduler.base_lrs)
            for group, factor in zip(scheduler.optimizer.param_groups, scheduler.lr_lambdas, strict=True):
                group.update(initial_lr=lr, lr=lr * factor(scheduler.last_epoch))
