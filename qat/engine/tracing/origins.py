"""While tracing: which op made each tensor, and which tensors come from the model's weights alone."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qat.engine.tracing.graph import Value
from qat.support.torch_private import version_of

#: The node that stands for every parameter, buffer and other tensor that no traced op made.
CONSTANT = 0


@dataclass(frozen=True)
class Origin:
    """Which output of which node a tensor is, and the tensor's version counter at that time."""

    value: Value
    version: int
    #: The parameter or buffer that the tensor is, or is computed from without any input.
    weight: str | None


class Origins:
    """The origin of every living tensor. It holds them weakly, so tracing keeps no activation alive."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.known: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.constants = 0
        self._name_weights()

    def rank(self, weight: str) -> tuple[bool, bool]:
        """Ranks the names that a computed weight could take: a parameter's over a buffer's, and that over none."""
        return weight in self.parameters, bool(weight)

    def living_nodes(self) -> set[int]:
        return {origin.value[0] for origin in self.known.values()}

    def _name_weights(self) -> None:
        self.parameters = {name for name, _ in self.root.named_parameters()}
        for name, tensor in (*self.root.named_parameters(), *self.root.named_buffers()):
            self._constant(tensor, name)

    def _constant(self, tensor: Tensor, name: str) -> None:
        self.constants += 1
        self.set(tensor, (CONSTANT, self.constants), name)

    def set(self, tensor: Tensor, value: Value, weight: str | None = None) -> None:
        self.known[tensor] = Origin(value, version_of(tensor), weight)

    def of(self, tensor: Tensor) -> Origin:
        if (origin := self.known.get(tensor)) is not None:
            return origin
        if isinstance(tensor, nn.Parameter):
            self._name_weights()  # Sharded and lazy modules swap their parameters as they run.
        if tensor not in self.known:
            self._constant(tensor, "")
        return self.known[tensor]

    def changed_through_alias(self, tensor: Tensor) -> bool:
        """Whether an activation was changed in place through a view, since the op that made it."""
        origin = self.of(tensor)
        return origin.weight is None and origin.version != version_of(tensor)
