"""Makes Lightning's checkpointing, early stopping and weight averaging work with quantization."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from torch import nn

#: The method to replace, and what it should then return. Lightning has no public way to pause either.
_PAUSES = ((EarlyStopping, "_should_skip_check", True), (ModelCheckpoint, "check_monitor_top_k", False))


class _Returning:
    def __init__(self, value: bool) -> None:
        self.value = value

    def __call__(self, *args: Any, **kwargs: Any) -> bool:
        return self.value


def _callbacks(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def pause_model_selection(trainer: Trainer, paused: bool) -> None:
    """A float epoch's score must neither be the best one nor use up early stopping's patience."""
    for callback in _callbacks(trainer):
        for kind, method, answer in _PAUSES:
            if isinstance(callback, kind) and paused:
                vars(callback)[method] = _Returning(answer)
            elif isinstance(vars(callback).get(method), _Returning):
                del vars(callback)[method]


def align_weight_averaging(trainer: Trainer, module: LightningModule) -> None:
    """Makes `WeightAveraging` copy the prepared module, and load its checkpoint state before our callback does."""
    averaging = [callback for callback in _callbacks(trainer) if isinstance(callback, WeightAveraging)]
    for callback in averaging:
        if callback._average_model is not None:
            callback.setup(trainer, module, "fit")
    # A new list, as Lightning is iterating over the old one.
    trainer.callbacks = [*averaging, *(c for c in _callbacks(trainer) if c not in averaging)]  # type: ignore[attr-defined]


def averaged_module(trainer: Trainer) -> nn.Module | None:
    averages = (c._average_model for c in _callbacks(trainer) if isinstance(c, WeightAveraging))
    return next((average.module for average in averages if average is not None), None)


def refits_statistics(trainer: Trainer) -> bool:
    """Whether this is the extra epoch in which SWA measures BN statistics for the averaged weights."""
    return any(
        isinstance(callback, StochasticWeightAveraging) and trainer.current_epoch > callback.swa_end
        for callback in _callbacks(trainer)
    )
