"""While tracing: which op made each tensor, and which tensors come from the model's weights alone."""

from collections.abc import Container
from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qat.engine.ops.constants import Formula
from qat.engine.tracing.graph import Value
from qat.support.torch_private import version_of

#: The node that stands for every parameter, buffer and other tensor that was there before the forward pass.
CONSTANT = 0
#: The node that stands for every other tensor that no traced op made. It may hold anything, so it is an activation.
UNKNOWN = -1


@dataclass(frozen=True)
class Origin:
    """Which output of which node a tensor is, and the tensor's version counter at that time."""

    value: Value
    version: int
    #: The parameter or buffer that the tensor is, or is computed from without any input.
    weight: str | None
    #: How to compute it from the model's tensors, if it is a vector that `ops/constants.py` can compute.
    formula: Formula | None = None


class Origins:
    """The origin of every living tensor. It holds them weakly, so tracing keeps no activation alive.

    `lasting` holds the tensors that an earlier forward pass has read, and that have outlived it.
    """

    def __init__(self, root: nn.Module, lasting: Container[Tensor]) -> None:
        self.root, self.lasting = root, lasting
        self.known: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.constants = self.unknowns = 0
        self._name_weights()

    def rank(self, weight: str) -> tuple[bool, bool]:
        """Ranks the names that a computed weight could take: a parameter's over a buffer's, and that over none."""
        return weight in self.parameters, bool(weight)

    def living_nodes(self) -> set[int]:
        return {origin.value[0] for origin in self.known.values()}

    def _name_weights(self) -> None:
        self.parameters = dict(self.root.named_parameters())
        for name, tensor in (*self.root.named_parameters(), *self.root.named_buffers()):
            self._constant(tensor, name)

    def _constant(self, tensor: Tensor, name: str) -> None:
        self.constants += 1
        self.set(tensor, (CONSTANT, self.constants), name, (f"@{name}",) if name else None)

    def set(self, tensor: Tensor, value: Value, weight: str | None = None, formula: Formula | None = None) -> None:
        self.known[tensor] = Origin(value, version_of(tensor), weight, formula)

    def of(self, tensor: Tensor) -> Origin:
        if (origin := self.known.get(tensor)) is not None:
            return origin
        if isinstance(tensor, nn.Parameter):
            self._name_weights()  # Sharded and lazy modules swap their parameters as they run.
        if tensor not in self.known and (tensor in self.lasting or isinstance(tensor, nn.Parameter)):
            self._constant(tensor, "")
        elif tensor not in self.known:
            self.unknowns += 1
            self.set(tensor, (UNKNOWN, self.unknowns))
        return self.known[tensor]

    def changed_through_alias(self, tensor: Tensor) -> bool:
        """Whether a tensor was changed in place through a view, since the op that made it.

        Models clamp and mask their parameters in that way, and those stay weights.
        """
        origin = self.of(tensor)
        if origin.version == version_of(tensor) or isinstance(tensor, nn.Parameter):
            return False
        parameter = self.parameters.get(origin.weight or "")
        return parameter is None or parameter.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr()
