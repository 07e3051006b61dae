"""What tracing finds: the ops, merged over all examples and both modes, and which feeds which."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from qat.config.runtimes import Kind
from qat.engine.intercept.site_lookup import Flow
from qat.engine.ops.constants import AffineStep
from qat.engine.ops.convolutions import Coverage
from qat.engine.ops.op import Op, Role, Weighted

#: (node, which of its outputs)
Value = tuple[int, int]


@dataclass
class TracedWeight:
    """An op's weight. `shape` has the output channels first, and `left` marks the left operand of a product."""

    name: str
    shape: tuple[int, ...]
    left: bool
    groups: int = 1
    #: Where it starts in its tensor, which tells the slices of one parameter apart.
    offset: int = 0
    #: Whether the input's or the output's channels are not where the op's row says. See `Contraction`.
    moves_channels: bool = False
    coverage: Coverage | None = None
    #: These tell a fixed filter from a layer. The first says whether it comes from any parameter.
    is_learned: bool = True
    is_frozen: bool = False
    is_nonnegative: bool = False
    has_bias: bool = False


@dataclass
class TracedRecurrence:
    kind: str
    directions: int
    sweeps: list[list[TracedWeight]]


@dataclass
class TracedBatchNorm:
    """A batch norm that can be folded. `dimensions` is its input's rank; for the rest, see `plan.Fold`."""

    tensors: tuple[str | None, ...]
    eps: float
    dimensions: int
    live: bool = False


@dataclass(frozen=True)
class TracedAffine:
    """Arithmetic of an activation with a constant that has one value per channel, or one in all."""

    step: AffineStep
    #: The axis of its channels, counted from the end. None for a single value.
    axis: int | None


@dataclass
class TracedCall:
    """One place where a module is called. `whole` is the op that stands for all of it, if any."""

    id: int
    module: str
    parent: int | None
    whole: Op | None
    method: str
    in_eval: bool = False


@dataclass(eq=False)
class Node:
    """One op at one place in the model's code, with what tracing saw of it."""

    id: int
    name: str
    op: Op | None = None
    call: TracedCall | None = None
    #: Its position among the ops of that name in its module's call.
    index: int = 0
    #: The values that each float operand can be in eval mode, which is the model that ships.
    inputs: list[set[Value]] = field(default_factory=list)
    #: Everything that feeds it, operand or not, in either mode.
    sources: set[int] = field(default_factory=set)
    users: set[int] = field(default_factory=set)
    in_eval: bool = False
    is_output: bool = False
    #: Its result outlives the forward pass, as a feature that the model or a hook keeps does.
    kept: bool = False
    #: Computed from parameters and constants alone.
    constant: bool = False
    #: It reads -inf or very negative numbers, as in an attention mask.
    masking: bool = False
    #: An output that can be quantized is a single float tensor.
    single_output: bool = True
    dimensions: int = 0
    #: The shape of its first output, in eval mode.
    shape: tuple[int, ...] = ()
    #: Whether it is a mean over spatial axes only, and not over the batch or the channels.
    spatial: bool = False
    weight: TracedWeight | None = None
    recurrence: TracedRecurrence | None = None
    batch_norm: TracedBatchNorm | None = None
    clamp: tuple[float, float] | None = None
    #: What each of its calls was, in either mode. It can fold only if all were the same `TracedAffine`.
    affine: set[TracedAffine | None] = field(default_factory=set)
    #: The nodes that it divides by.
    divisors: set[int] = field(default_factory=set)
    #: Its multiplications on all the examples in eval mode, if it is a product or a convolution.
    multiplications: int = 0
    #: Something that tracing cannot see reads its result.
    is_read_unseen: bool = False
    #: It runs under one of `torch.func`'s transforms.
    is_transformed: bool = False

    @property
    def role(self) -> Role:
        if self.op is None:
            return "float"
        return "own_range" if self.op.role == "weighted" and self.weight is None else self.op.role

    @property
    def weighted(self) -> Weighted | None:
        """The row's description of the weight, if this call has one that a file can store."""
        return self.op.weighted if self.op is not None and self.weight is not None else None

    @property
    def kind(self) -> Kind | None:
        return self.op.weighted.kind if self.op is not None and self.op.weighted is not None else None

    @property
    def module(self) -> str:
        return self.call.module if self.call else ""


@dataclass
class Graph:
    """The traced ops and module calls by id, and the state machine that finds them in a forward pass."""

    nodes: dict[int, Node] = field(default_factory=dict)
    calls: dict[int, TracedCall] = field(default_factory=dict)
    flow: Flow = field(default_factory=Flow)
    #: The scopes whose first call fills a cache.
    caching: frozenset[str] = frozenset()
    #: The sites and the calls that stand for several places in the code: branches that run the same op at one point.
    merged: set[int] = field(default_factory=set)
    #: The size of each parameter that eval mode reads.
    parameter_sizes: dict[str, int] = field(default_factory=dict)
    #: Whether the model calls `torch.autograd.grad`.
    takes_gradients: bool = False
    #: The modules that do not run on the examples in train mode.
    traced_in_eval: tuple[str, ...] = ()

    def enclosing(self, node: Node) -> Iterator[TracedCall]:
        """The calls that were open when the node ran, innermost first."""
        call = node.call
        while call is not None:
            yield call
            call = None if call.parent is None else self.calls[call.parent]

    def is_merged(self, node: Node) -> bool:
        """Whether the node has no weight, and stands for ops in several branches, which no one range would fit."""
        if not self.merged or node.weight or node.recurrence:
            return False
        return node.id in self.merged or any(call.id in self.merged for call in self.enclosing(node))

    def users(self, node: Node) -> list[Node]:
        return [self.nodes[user] for user in sorted(node.users)]

    def sources(self, node: Node) -> list[Node]:
        return [self.nodes[source] for source in sorted(node.sources)]


def reach(start: Iterable[Node], onward: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """`start`, and every node that is reachable from it through `onward`, in breadth-first order."""
    found = list(dict.fromkeys(start))
    visited = set(found)
    for node in found:
        for other in onward(node):
            if other not in visited:
                visited.add(other)
                found.append(other)
    return found
