"""Without labels, a model is scored by how closely it follows the float model on samples that it has not seen."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.exporting.check.task import Task
from qat.exporting.interface import detections
from qat.support.examples import Example
from qat.support.progress import tracked
from qat.support.pytree import map_tensors, named_tensors, tensors_in
from qat.tuning.distillation import Teacher
from qat.tuning.losses import class_rows, logits_path, real_tokens

SAME_TOP, COSINE = "same top class", "cosine to float"
#: The float model's results are kept up to this size. A language model's are larger, and are computed again.
_KEPT_BYTES = 1 << 28


def _rows(result: Any, call: Example) -> tuple[Tensor, bool]:
    """The model's first float output with a row for each prediction, and whether those rows are class scores."""
    x = real_tokens(next((x for x in tensors_in(result) if x.is_floating_point()), tensors_in(result)[0]), call).cpu()
    if x.dim() < 2 or x.shape[1:].numel() == 1:
        return x.reshape(1, -1).float(), False
    if "logits" in result if isinstance(result, Mapping) else x.dim() == 2:
        return class_rows(x), True
    return (x.flatten(0, 1) if x.dim() == 3 else x.flatten(1)).float(), False


class HeldOut:
    """An evaluation on the held-out calls."""

    def __init__(self, teacher: Teacher, calls: list[Example]) -> None:
        self.teacher, self.calls = teacher, calls
        self.kept: dict[int, Any] = {}

    def _expected(self, index: int) -> Any:
        if index in self.kept:
            return self.kept[index]
        result = self.teacher.predict(self.calls[index])
        if sum(x.nbytes for x in tensors_in((self.kept, result))) <= _KEPT_BYTES:
            self.kept[index] = result
        return result

    def __call__(self, model: nn.Module | None) -> dict[str, float]:
        """None scores the float model itself."""
        found: dict[str, list[Tensor]] = {SAME_TOP: [], COSINE: []}
        for index, call in enumerate(tracked("  scoring", self.calls)):
            expected = self._expected(index)
            results = expected if model is None else call.placed_like(model)(model), expected
            on_cpu = (map_tensors(Tensor.cpu, each) for each in results)
            (got, are_classes), (wanted, _) = (_rows(each, call) for each in detections.comparable(*on_cpu))
            if are_classes:
                found[SAME_TOP].append((got.argmax(1) == wanted.argmax(1)).float())
            if are_classes and got.shape[1] > 2:  # Two values less their mean always lie on one line.
                got, wanted = (x - x.mean(1, keepdim=True) for x in (got, wanted))
            found[COSINE].append(torch.where((got == wanted).all(1), 1.0, F.cosine_similarity(got, wanted)))
        return {name: float(torch.cat(values).mean()) for name, values in found.items() if values}

    @torch.no_grad()
    def loss(self, model: nn.Module) -> float:
        """The accuracy that the model is expected to lose, or 1 less the cosine if it has no known class scores.

        The float model's probabilities stand in for labels. So a close call that changes costs next to nothing.
        """
        lost = []
        for index, call in enumerate(self.calls):
            expected = self._expected(index)
            if (path := logits_path(self.teacher.model, expected)) is None:
                return 1 - self(model)[COSINE]
            got, wanted = (
                class_rows(real_tokens(dict(named_tensors(each))[path], call))
                for each in (call.placed_like(model)(model), expected)
            )
            chances = wanted.softmax(1)
            lost.append(chances.amax(1) - chances.gather(1, got.argmax(1, keepdim=True))[:, 0])
        return float(torch.cat(lost).mean())

    def task(self, replica: nn.Module) -> Task:
        scores = {"float": self(None), "simulated": self(replica)}
        # These scores compare all the outputs already, so one batch will do for the comparison with the simulation.
        return Task(replica, self, scores, directions=dict.fromkeys((SAME_TOP, COSINE), True), compared_samples=1)
