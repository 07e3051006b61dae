"""The runtimes that run an exported file, as data. A new runtime is one row here, and the class that the row names."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from qat.config.targets import target_named
from qat.support.errors import require_one_of

#: What a layer with a weight computes. A product is exactly `F.linear` with a 2-d weight, and a lookup an embedding.
#: Any other op runs as itself on its quantized weight, and counts as a convolution.
Kind = Literal["product", "convolution", "transposed_convolution", "lookup"]


@dataclass(frozen=True)
class Kernels:
    """What a runtime can compute in int8. The planner reads this, so that training simulates what will really run."""

    #: Ops without a weight that have an int8 kernel. They are quantized where their neighbours are.
    int8_ops: frozenset[str]
    #: Ops without a weight that fuse with a ReLU or ReLU6 after them, as layers do.
    fuse_relu: frozenset[str]
    #: Layers that can read int8 and write floats. The output of any other static layer needs a range.
    write_floats: frozenset[Kind]
    #: Layers that can take their input's range at run time. A dynamic scheme leaves the others weight-only.
    dynamic: frozenset[Kind]
    #: A layer has an int8 kernel only if its weight has at most this many dimensions.
    largest_rank: int = 5
    #: Activations that run in int8 as `x * gate(x)`, or as that gate alone. See `numerics/gates.py`.
    gated: frozenset[str] = frozenset()
    #: Whether even the layers that give the model's outputs write int8, since they have no other int8 kernel.
    rounds_outputs: bool = False
    #: Whether a dynamic layer gives each row of its input a range, and not one to all of it.
    dynamic_by_row: bool = False
    #: Whether its files hold recurrent layers, activations of over 8 bits, and products with a small float weight.
    supports_all_schemes: bool = True
    #: The lowest integer that a weight may have.
    lowest_weight: int = -128
    #: Converting a value to or from int8 takes the time that int8 saves on this many multiplications of a convolution.
    #: 0 if the runtime fuses its conversions.
    conversion_cost: int = 0


_POOLS = (f"{pool}{n}d" for pool in ("avg_pool", "adaptive_avg_pool") for n in "123")
ONNX_RUNTIME_KERNELS = Kernels(
    int8_ops=frozenset({"add", "mul", "cat", "mean", "leaky_relu", "sigmoid", *_POOLS}),
    fuse_relu=frozenset({"add"}),
    write_floats=frozenset({"product", "transposed_convolution"}),
    dynamic=frozenset({"product"}),
    conversion_cost=160,
)
_WRITING_FLOATS = replace(ONNX_RUNTIME_KERNELS, write_floats=frozenset(get_args(Kind)), conversion_cost=0)
XNNPACK_KERNELS = Kernels(
    int8_ops=frozenset({"add", "mul", "cat", "mean", "adaptive_avg_pool2d", "sigmoid"}),
    fuse_relu=frozenset({"add"}),
    write_floats=frozenset(),
    dynamic=frozenset({"product"}),
    largest_rank=4,
    gated=frozenset({"silu", "hardswish", "hardsigmoid"}),
    rounds_outputs=True,
    dynamic_by_row=True,
    supports_all_schemes=False,
    lowest_weight=-127,
)


@dataclass(frozen=True)
class Runtime:
    """One way to run the files of one format."""

    suffix: str
    #: `module:Class` of its `LoadedModel`. It is imported only when the runtime is used.
    loader: str
    #: The package that it needs, as it is imported.
    package: str
    #: None if it computes the file's numbers in float arithmetic. Such a runtime is used only on request.
    #: Any other checks each export once it is installed.
    kernels: Kernels | None = ONNX_RUNTIME_KERNELS
    #: The `target` of a plan for it, unless the user names one.
    target: str = "x86"
    #: Our extra that installs the package, if its name is another.
    extra: str | None = None


#: Among those of one format, the first that is installed is the default.
RUNTIMES = {
    "onnxruntime": Runtime(".onnx", "qat.exporting.onnx.onnx_runtime:OnnxRuntimeModel", "onnxruntime"),
    "openvino": Runtime(".onnx", "qat.exporting.onnx.openvino:OpenVinoModel", "openvino", _WRITING_FLOATS),
    "inductor": Runtime(
        ".pt2", "qat.exporting.pt2.inductor:InductorModel", "torchao", replace(_WRITING_FLOATS, largest_rank=4)
    ),
    "torch": Runtime(".pt2", "qat.exporting.pt2.plain_torch:TorchModel", "torch", kernels=None),
    # XNNPACK's kernels are exact with weights of ±127 on every CPU.
    "litert": Runtime(
        ".tflite", "qat.exporting.mobile.litert:LiteRtModel", "ai_edge_litert", XNNPACK_KERNELS, "arm", "litert"
    ),
    "executorch": Runtime(
        ".pte", "qat.exporting.mobile.executorch:ExecuTorchModel", "executorch", XNNPACK_KERNELS, "arm"
    ),
}
DEFAULT_RUNTIME = "onnxruntime"


def kernels_of(runtime: str) -> Kernels:
    """Raises unless a plan can be made for this runtime."""
    with_kernels = {name: row.kernels for name, row in RUNTIMES.items() if row.kernels is not None}
    require_one_of("runtime", runtime, with_kernels)
    return with_kernels[runtime]


def target_for(runtime: str, target: str | None) -> str:
    """The target of a plan. Raises if either name is unknown."""
    kernels_of(runtime)
    chosen = RUNTIMES[runtime].target if target is None else target
    target_named(chosen)
    return chosen
