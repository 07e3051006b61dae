"""The plan: every decision about how a model is quantized, as plain data.

Training, export, `describe` and checkpoints all read it.
"""

import math
from dataclasses import dataclass
from typing import Literal

from qat.config.qconfig import Activations, Scheme, Weights
from qat.config.runtimes import DEFAULT_RUNTIME, Kernels, Kind, kernels_of
from qat.engine.intercept.site_lookup import Edge
from qat.engine.ops.constants import AffineStep
from qat.engine.ops.convolutions import Coverage
from qat.engine.ops.op import Weighted
from qat.engine.ops.table import WEIGHTED_BY_NAME

#: A convolution over patches of at least this many pixels is a transformer's patch embedding.
_PATCH_PIXELS = 64


@dataclass(frozen=True)
class Quantizer:
    """An activation with a range of its own."""

    name: str
    #: The module whose phase switches it.
    module: str
    spec: Activations
    #: The bounds of the ReLU or ReLU6 fused into it. None stands for no bound.
    floor: float | None = None
    ceiling: float | None = None
    #: Beyond these bounds the op that follows gives the same result, so the range stops there.
    useful: tuple[float | None, float | None] = (None, None)
    #: Which of the plan's `factor_groups` gives it per-channel factors, and its channels' axis: 1 or -1.
    factors: tuple[int, int] | None = None


@dataclass(frozen=True)
class Fold:
    """The batch norm that follows a layer, and where its tensors are. With `steps`, it is constant arithmetic."""

    site: int
    module: str
    #: The attribute names of mean, variance, gamma and beta.
    tensors: tuple[str | None, ...]
    eps: float
    #: Whether it takes batch statistics while its module trains.
    live: bool
    #: The innermost call that holds both the layer and the BN. Outside it, the layer runs alone and must not fold.
    within: int | None
    #: The scales and shifts that stand in for a batch norm, of which `site` is the last.
    steps: tuple[AffineStep, ...] = ()


@dataclass(frozen=True)
class Layer:
    """What a weighted site does with its weight."""

    weight: str
    #: The weight's shape, output channels first.
    shape: tuple[int, ...]
    scheme: Scheme
    spec: Weights
    #: Whether the weight is the left operand of a matrix product.
    left: bool = False
    fold: Fold | None = None
    #: A weight that is not quantized per channel has a scale for each of this many blocks of rows: its gates.
    blocks: int = 1
    #: A convolution's `groups`, or the number of matrices in a product's stack.
    groups: int = 1
    #: Whether the op has its channels on other axes than its row says. Calibration then only sets its ranges.
    moves_channels: bool = False
    #: Whether a dynamic layer gives each row of its input a range of its own.
    by_row: bool = False
    coverage: Coverage | None = None
    #: Whether it is dynamic, and calibration may equalize its input's channels.
    equalize: bool = False


@dataclass(frozen=True)
class Input:
    """An operand of a site that is on a grid. `slot` counts the op's float operands."""

    slot: int
    quantizer: int
    #: True if the value arrives in float and this site rounds it. False if it is on the quantizer's grid already.
    own: bool


@dataclass(frozen=True)
class Sweep:
    """One direction of one layer of a recurrent site."""

    #: The sites of its matrices: input to hidden, hidden to hidden, and the projection if there is one.
    matrices: tuple[int, ...]
    #: The quantizer of each point that `numerics.cells` names, where it has one.
    points: tuple[tuple[str, int], ...]
    split_gates: bool


Status = Literal["int8", "dynamic", "weight_only", "float16", "fused", "keeps_range", "float"]
#: The notes of an op that a rule leaves in float, and of layers that the planner made `weight_only` or `dynamic`.
BY_MAPPING = "the mapping says so"
SLOWER_IN_INT8 = "int8 would be slower, with the conversions around it"
BESIDE_A_GATE = "beside a gated product, whose size differs widely between tokens"


@dataclass(frozen=True)
class Site:
    """One op at one place in the model's code, and how it runs."""

    id: int
    name: str
    module: str
    op: str
    status: Status
    #: The rule of the mapping that chose its qconfig.
    rule: str
    #: What it is fused into, or why it stays float.
    note: str = ""
    inputs: tuple[Input, ...] = ()
    layer: Layer | None = None
    output: int | None = None
    sweeps: tuple[Sweep, ...] = ()
    #: For a batch norm or a ReLU whose status is `fused`: the id of the site that it is fused into.
    fused_into: int | None = None
    #: For an op of `numerics.gates`: the quantizer of its gate's input, and that of the gate unless it is the result.
    gate: tuple[int, ...] = ()

    @property
    def weighted(self) -> Weighted | None:
        """What the op table says about its weight, if it has a quantized one."""
        return WEIGHTED_BY_NAME[self.op] if self.layer is not None else None


@dataclass(frozen=True)
class Call:
    """One place where a module, or a helper method of it, is called."""

    id: int
    module: str
    #: The name and role of the op that stands for all of the module, if it is opaque or registered.
    whole: tuple[str, str] | None = None
    method: str = "forward"


@dataclass(frozen=True)
class FloatShare:
    """What stays in float, each from 0 to 1."""

    #: Of the values in the parameters and filters that eval mode reads.
    weights: float
    #: Of the multiplications in products, convolutions and attention, on the examples.
    arithmetic: float


@dataclass(frozen=True)
class Plan:
    """All decisions about one model. Its field names are part of the checkpoint format."""

    target: str
    #: The submodules that were prepared, with their children.
    roots: tuple[str, ...]
    sites: tuple[Site, ...]
    quantizers: tuple[Quantizer, ...]
    calls: tuple[Call, ...]
    edges: tuple[Edge, ...]
    unrolled: tuple[int, ...]
    #: Modules in which an op that no example reached may run in float.
    lenient: tuple[str, ...]
    #: The number of channels of each set of quantizers that share their factors.
    factor_groups: tuple[int, ...] = ()
    #: The scopes whose first call fills a cache. In them, an op that reads no input is never a site.
    caching: tuple[str, ...] = ()
    #: The ops that had no row in the op table when this plan was made, and so are no sites in it.
    passing_ops: tuple[str, ...] = ()
    #: Whether the model calls `torch.autograd.grad` in eval mode.
    takes_gradients: bool = False
    float_share: FloatShare | None = None
    #: The runtime whose kernels it is made for.
    runtime: str = DEFAULT_RUNTIME
    #: The modules that need more than the example in train mode, such as targets, and so were traced in eval mode.
    traced_in_eval: tuple[str, ...] = ()
    #: The LoRA layers that run with their adapters merged into the weight.
    merged_adapters: tuple[str, ...] = ()
    #: False if it was made before format version 5, when `auto` made the layers behind a gated product static, and
    #: weights of few bits had one level less.
    knows_gates: bool = False

    def rounded_layers(self) -> set[int]:
        """The sites whose result has a range, be it behind the ops that are fused into them."""
        return {site.fused_into or site.id for site in self.sites if site.output is not None}

    def rewritten_convolutions(self) -> dict[int, Kind]:
        """By site: the kind of layer that an export writes in its place, to get an int8 kernel."""
        kernels, rounded = kernels_of(self.runtime), self.rounded_layers()

        def written_as(layer: Layer, is_rounded: bool) -> Kind | None:
            pixels = math.prod(layer.shape[2:])
            if layer.coverage is None or (layer.spec.group_size and pixels > 1):
                return None  # Other rows would give its groups other scales.
            if layer.coverage != "patches":
                return "convolution" if is_rounded else "product" if layer.coverage == "tiles" else None
            lacks_kernel = pixels == 1 and not is_rounded and "convolution" not in kernels.write_floats
            # OpenVINO runs a patch embedding in float, and with a free batch size gives all its channels one bias.
            is_embedding = pixels >= _PATCH_PIXELS and not kernels.rounds_outputs
            return "product" if lacks_kernel or is_embedding else None

        static = (site for site in self.sites if site.status == "int8" and not self.takes_gradients)
        return {s.id: kind for s in static if s.layer and (kind := written_as(s.layer, s.id in rounded))}

    def on_float_kernels(self, kernels: Kernels | None) -> set[int]:
        """The int8 layers that a runtime with these kernels computes in float, on their rounded values."""
        rounded, rewritten = self.rounded_layers(), self.rewritten_convolutions()

        def has_kernel(site: Site, layer: Layer) -> bool:
            kind = rewritten.get(site.id) or WEIGHTED_BY_NAME[site.op].kind
            is_wide = any(self.quantizers[each.quantizer].spec.wide for each in site.inputs)
            if kernels is None or is_wide or len(layer.shape) > kernels.largest_rank:
                return False
            can_write = site.id in rounded or kind in kernels.write_floats or site.status == "dynamic"
            return can_write and kind not in ("lookup", "transposed_convolution")

        multiplying = (site for site in self.sites if site.status in ("int8", "dynamic"))
        return {site.id for site in multiplying if site.layer and not has_kernel(site, site.layer)}

    def recurrent_matrices(self) -> set[int]:
        """The sites that are parts of a recurrent layer."""
        return {matrix for site in self.sites for sweep in site.sweeps for matrix in sweep.matrices}

    def quantization(self) -> dict[str, object]:
        """The settings that decide the results, by name. Plans that agree on these can share their ranges."""
        layers = {s.name: (k.shape, k.scheme, k.spec, k.blocks) for s in self.sites if (k := s.layer)}
        return {
            "the runtime": self.runtime,
            "the target": self.target,
            "the merged adapters": self.merged_adapters,
            **layers,
            **{q.name: q.spec for q in self.quantizers},
        }
