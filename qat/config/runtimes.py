"""The runtimes that run an exported file, as data. A new runtime is one row here, and the class that the row names."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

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
    #: Layers that have an int8 kernel at all, if their weight has at most `largest_rank` dimensions.
    int8_layers: frozenset[Kind] = frozenset({"product", "convolution"})
    largest_rank: int = 5


_POOLS = (f"{pool}{n}d" for pool in ("avg_pool", "adaptive_avg_pool") for n in "123")
ONNX_RUNTIME_KERNELS = Kernels(
    int8_ops=frozenset({"add", "mul", "cat", "mean", "leaky_relu", "sigmoid", *_POOLS}),
    fuse_relu=frozenset({"add"}),
    write_floats=frozenset({"product", "transposed_convolution"}),
    dynamic=frozenset({"product"}),
)
_WRITING_FLOATS = replace(ONNX_RUNTIME_KERNELS, write_floats=frozenset(get_args(Kind)))


@dataclass(frozen=True)
class Runtime:
    """One way to run the files of one format."""

    suffix: str
    #: `module:Class` of its `LoadedModel`. It is imported only when the runtime is used.
    loader: str
    #: The package that it needs, as it is imported. Our extra has the same name.
    package: str
    #: None if it computes the file's numbers in float arithmetic. Such a runtime is used only on request.
    #: Any other checks each export once it is installed. The planner reads only the kernels of `PLANNED_FOR`.
    kernels: Kernels | None = ONNX_RUNTIME_KERNELS


#: Among those of one format, the first that is installed is the default.
RUNTIMES = {
    "onnxruntime": Runtime(".onnx", "qat.exporting.onnx.onnx_runtime:OnnxRuntimeModel", "onnxruntime"),
    "openvino": Runtime(".onnx", "qat.exporting.onnx.openvino:OpenVinoModel", "openvino", _WRITING_FLOATS),
    "inductor": Runtime(
        ".pt2", "qat.exporting.pt2.inductor:InductorModel", "torchao", replace(_WRITING_FLOATS, largest_rank=4)
    ),
    "torch": Runtime(".pt2", "qat.exporting.pt2.plain_torch:TorchModel", "torch", kernels=None),
}
#: Plans are made for this runtime's kernels.
PLANNED_FOR = "onnxruntime"
