"""More inputs for the network, like those of the training step at hand, without running the user's step again."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from qat.callbacks import loaders
from qat.engine.examples import Example
from qat.engine.structure import map_tensors, named_tensors, plain_values, tensors_in
from qat.engine.untouched import keeping_random_state
from qat.tuning.measuring import over_ranks


def on_all_ranks(holds: bool, trainer: Trainer) -> bool:
    flag = torch.tensor([float(holds)], device=trainer.strategy.root_device)
    over_ranks([flag], dist.ReduceOp.MIN)
    return bool(flag)


class StepInputs:
    """Learns where in a batch the network's inputs are, by seeing which of its tensors the step passed on."""

    def __init__(self, trainer: Trainer, batch: Any, call: Example) -> None:
        self.trainer, self.call = trainer, call.placed_like(trainer.lightning_module)
        places = {id(tensor): path for path, tensor in named_tensors(batch)}
        self.paths = [places.get(id(tensor)) for tensor in tensors_in(call)]
        self.places = {path for path, _ in named_tensors(batch)}
        # A number or a string among the arguments may describe this very batch, as a list of lengths does.
        described = any(not isinstance(value, bool | None) for value in plain_values(call).values())
        #: False if the step changes the batch before the network gets it.
        self.found = on_all_ranks(None not in self.paths and not described, trainer)

    def _example(self, batch: Any) -> Example:
        """A batch with other tensors than the step's is stood in for by that, so that ranks stay in step."""
        trainer = self.trainer
        batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        tensors: dict[Any, Any] = dict(named_tensors(trainer.strategy.batch_to_device(batch)))
        alike = (tensors[path] for path in self.paths) if tensors.keys() == self.places else iter(tensors_in(self.call))
        return map_tensors(lambda old: next(alike).to(old.device), self.call).placed_like(trainer.lightning_module)

    def examples(self, count: int) -> Iterator[Example]:
        """This step's inputs, and others from the training data up to `count` in all."""
        trainer = self.trainer
        with keeping_random_state(trainer.lightning_module):
            yield self.call.placed_like(trainer.lightning_module)
            if self.found:
                batches = loaders.sample_of(
                    trainer.train_dataloader, count - 1, trainer.global_rank, trainer.world_size
                )
                yield from map(self._example, batches)
