"""Which kernels ONNX Runtime really runs for a file, and how fast."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnxruntime

from qat.engine.plan import Plan
from qat.export.runtime import open_session

_INTEGER_PRODUCTS = {
    *("QGemm", "MatMulInteger", "MatMulIntegerToFloat", "ConvInteger"),
    *("DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
}
_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_FLOAT_PRODUCTS = {
    "Conv",
    "FusedConv",
    "NhwcFusedConv",
    "ConvTranspose",
    "Gemm",
    "FusedGemm",
    "MatMul",
    "FusedMatMul",
    *("LSTM", "GRU", "RNN"),
}
#: Below this many channels, int8 kernels do not fill their vector registers.
_NARROW = 32


def _optimized_graph(path: Path) -> onnx.GraphProto:
    with TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = f"{folder}/optimized.onnx"
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        open_session(path, options)
        return onnx.load(options.optimized_model_filepath, load_external_data=False).graph


def count_kernels(path: Path) -> dict[str, dict[str, int]]:
    """The optimized graph's ops by what they compute in. Arithmetic on shapes is left out."""
    counts: dict[str, Counter[str]] = {"int8": Counter(), "float": Counter(), "conversions": Counter()}
    _count(_optimized_graph(path), {}, counts)
    return {kind: dict(counter.most_common()) for kind, counter in counts.items()}


def _count(graph: onnx.GraphProto, kinds: dict[str, str], counts: dict[str, Counter[str]]) -> None:
    """A loop's body counts once, and both branches count."""
    bytes_ = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    kinds.update({t.name: "int8" if t.data_type in bytes_ else "shape" for t in graph.initializer})
    for node in graph.node:
        if bodies := [attribute.g for attribute in node.attribute if attribute.HasField("g")]:
            for body in bodies:
                _count(body, kinds, counts)
            continue
        op, inputs = node.op_type, [kinds.get(name, "float") for name in node.input if name]
        if op in _CONVERSIONS or (op == "Cast" and inputs[0] == "int8"):
            runs, gives = "conversions", "int8" if op.endswith("QuantizeLinear") else "float"
        elif op in _INTEGER_PRODUCTS:
            runs, gives = "int8", "int8" if op == "QGemm" and len(node.input) > 7 else "float"
        elif op in ("Shape", "Size") or set(inputs) <= {"shape"}:
            runs = gives = "shape"
        else:
            runs = gives = "int8" if op.startswith("QLinear") or inputs[0] == "int8" else "float"
        kinds.update(
            {name: gives if i == 0 or op not in _CONVERSIONS else "shape" for i, name in enumerate(node.output)}
        )
        if runs != "shape":
            counts[runs][op] += 1


def median_ms(runs: dict[str, Callable[[], Any]], seconds: float = 0.1, rounds: int = 3) -> dict[str, float]:
    """Times the functions in turns, so that a busy moment hits them alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            run()
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                run()
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(samples) for name, samples in times.items()}


def why_slower(plan: Plan, kernels: dict[str, dict[str, int]], latency_ms: dict[str, float]) -> str:
    layers = [site.layer for site in plan.sites if site.layer]
    narrow = sum(layer.shape[0] < _NARROW for layer in layers)
    in_float = {op: n for op, n in kernels["float"].items() if op in _FLOAT_PRODUCTS}
    conversions = sum(kernels["conversions"].values())
    causes = {
        f"{narrow} of {len(layers)} layers have under {_NARROW} channels, too few to fill int8 kernels": narrow * 2
        >= len(layers),
        f"these products run in float: {in_float}": bool(in_float),
        "a small recurrent layer spends its steps on the gates and not on the products": any(
            site.sweeps for site in plan.sites
        ),
        f"float ops between the int8 ones need {conversions} conversions": conversions > 4,
        "the model is so small that converting its inputs and outputs costs more than int8 saves": latency_ms["float"]
        < 0.5,
    }
    named = [cause for cause, holds in causes.items() if holds]
    fallback = "its layers are bound by memory or overhead, or this CPU lacks int8 dot-product instructions"
    return (
        f"int8 is slower than float here ({latency_ms['int8']:.3g} ms against {latency_ms['float']:.3g} ms): "
        f"{'; '.join(named) or fallback}."
    )
