"""Knowledge distillation from the float model into the quantized one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qat.engine.copies import device_replica
from qat.engine.prepare import unwrapped
from qat.engine.simulation.simulation import simulation_of
from qat.support.distributed import many_ranks
from qat.support.errors import ConfigError
from qat.support.examples import Example
from qat.support.preserve import RandomState, keeping_modes, keeping_random_state
from qat.support.torch_private import BatchNorm
from qat.tuning.losses import logits_path, loss_between


class Teacher:
    """A frozen float copy of a prepared model, for distillation (Hinton et al. 2015, arXiv:1503.02531).

    It runs as the model did, in the same train or eval mode and with the same dropout masks, so that the two differ
    only by quantization. The loss is the KL divergence for class scores. For any other output it is the squared error
    over the variance of the teacher's, which suits embeddings and regression.

    Args:
        model: A prepared model that is already trained. The copy has the weights that it has now.
        logits: Whether the model returns one tensor of class scores. By default those are known by an output called
            `logits`, or by the model's `num_classes`. False takes the squared error even of those.

    Example:
        >>> import qat, torch
        >>> x = torch.randn(4, 8)
        >>> model = qat.prepare(torch.nn.Linear(8, 2), example_inputs=(x,))
        >>> teacher = qat.Teacher(model)
        >>> teacher.loss(model(x), x).backward()
    """

    def __init__(self, model: nn.Module, logits: bool | None = None) -> None:
        self.model, self.logits = device_replica(unwrapped(model)), logits
        simulation_of(self.model).detach()
        self.model.requires_grad_(False)
        for module in self.model.modules():
            if isinstance(module, BatchNorm):
                module.momentum = 0.0  # Its statistics stay those of the float model.
        self.take_student(model)

    def take_student(self, model: nn.Module) -> None:
        """`model` is a prepared copy of the same float model."""
        self.root, self.student = unwrapped(model), simulation_of(model)
        original = self.student.original
        original.was_distilled = original.was_distilled or not original.was_trained
        self.student.draws.are_wanted = True

    @torch.no_grad()
    def predict(self, example: Example, module: str = "", method: str = "forward") -> Any:
        """The teacher's output for the example. `module` and `method` choose a part of it to call."""
        part = self.model.get_submodule(module)
        return example.placed_like(self.model)(part if method == "forward" else getattr(part, method))

    @contextmanager
    def like_student(self, random_state: RandomState | None) -> Iterator[None]:
        """Takes the student's modes, and draws what it drew from that state. Without one, it stays in eval mode."""
        if random_state is None:
            yield
            return
        student = self.student
        frozen = {student.scopes[name].module for name, phase in student.phases.items() if phase.freeze_bn}
        with keeping_modes(self.model), keeping_random_state(self.model):
            for ours, theirs in zip(self.model.modules(), self.root.modules(), strict=False):
                # Statistics over all ranks are closer to the running ones than to those of this rank's batch.
                is_synced = many_ranks() and (student.syncs_batch_norm or isinstance(theirs, nn.SyncBatchNorm))
                ours.training = theirs.training and not (
                    isinstance(ours, BatchNorm) and (theirs in frozen or is_synced)
                )
            # Other state that train mode moves, such as a codebook. Batch norms hold theirs by their momentum of 0.
            modules = (
                module for module in self.model.modules() if module.training and not isinstance(module, BatchNorm)
            )
            buffers = [(x, x.clone()) for module in modules for x in module.buffers(recurse=False)]
            random_state.restore()
            try:
                yield
            finally:
                for buffer, before in buffers:
                    buffer.copy_(before)

    def between(self, output: Any, target: Any, call: Example, module: str = "") -> Tensor:
        """The loss of the student's output against the teacher's, for that call of that module."""
        path = None if self.logits is False else logits_path(self.model.get_submodule(module), target)
        if self.logits and path is None:
            if not (isinstance(target, Tensor) and target.dim() > 1):
                raise ConfigError("logits=True is for a model that returns one tensor of class scores. Leave it out.")
            path = ()
        return loss_between(output, target, call, path)

    def loss_on(self, output: Any, call: Example) -> Tensor:
        with self.like_student(self.student.draws.of(output, call)):
            return self.between(output, self.predict(call), call)

    def loss(self, output: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """The distillation loss, a scalar to add to the task's loss. See the class for an example.

        Args:
            output: What the quantized model returned.
            *args: The positional arguments that it was called with.
            **kwargs: The keyword arguments that it was called with.
        """
        return self.loss_on(output, Example(args, kwargs))
