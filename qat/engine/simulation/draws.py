"""The random state that each training pass began with, so that a teacher can drop the same units."""

from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from qat.support.preserve import RandomState
from qat.support.pytree import tensors_in


class Draws:
    """It keeps a state for as long as one of that pass's outputs or inputs lives."""

    def __init__(self) -> None:
        #: False until the model has a teacher.
        self.are_wanted = False
        self._states = WeakIdKeyDictionary()

    def __reduce__(self) -> Any:
        return Draws, ()

    def add(self, state: RandomState, *values: Any) -> None:
        for tensor in tensors_in(values):
            self._states[tensor] = state

    def of(self, *values: Any) -> RandomState | None:
        """That of the latest pass to take or give the first known tensor among these."""
        return next((self._states[tensor] for tensor in tensors_in(values) if tensor in self._states), None)
