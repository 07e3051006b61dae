"""A few real inputs, from calibration or training, for the export to judge the model on. They are never stored."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from qat.support.examples import Example, batch_size
from qat.support.pytree import closed, map_tensors, opened, tensors_in

_ENOUGH_SAMPLES, _MOST_CALLS = 8, 8
#: Those from training stay on its device, since a copy to the CPU would wait for it.
_MOST_BYTES_ON_DEVICE, _MOST_BYTES = 1 << 25, 1 << 28


class Samples:
    """The first calls of the whole network in the latest calibration, or else in training."""

    def __init__(self) -> None:
        self.calls: list[Example] = []
        self.is_full = self.is_calibrating = False

    def __deepcopy__(self, memo: Any) -> "Samples":
        copied = Samples()
        copied.calls, copied.is_full = list(self.calls), self.is_full
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, ()  # A pickled model must not carry the user's data.

    def add(self, call: Example) -> None:
        inside = opened(call)
        tensors = tensors_in(inside)
        stays = not self.is_calibrating and not all(x.is_cpu for x in tensors)
        if any(type(x) is not Tensor or x.is_sparse for x in tensors):
            self.is_full = True
            return
        size = sum(x.nbytes for x in (*tensors, *tensors_in(self.calls)))
        if fits := size <= (_MOST_BYTES_ON_DEVICE if stays else _MOST_BYTES):
            self.calls.append(
                closed(map_tensors(lambda x: x.detach().to(x.device if stays else "cpu", copy=True), inside))
            )
        self.is_full = not fits or len(self.calls) >= _MOST_CALLS or sum(map(batch_size, self.calls)) >= _ENOUGH_SAMPLES

    @contextmanager
    def from_calibration(self) -> Iterator[None]:
        self.calls, self.is_full, self.is_calibrating = [], False, True
        try:
            yield
        finally:
            self.is_calibrating, self.is_full = False, bool(self.calls)
