"""What tracing finds: the ops, merged over all examples and both modes, and which feeds which."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from qat.config.runtimes import Kind
from qat.engine.intercept.site_lookup import Flow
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

    def enclosing(self, node: Node) -> Iterator[TracedCall]:
        """The calls that were open when the node ran, innermost first."""
        call = node.call
        while call is not None:
            yield call
            call = None if call.parent is None else self.calls[call.parent]

    def users(self, node: Node) -> list[Node]:
        return [self.nodes[user] for user in sorted(node.users)]
