"""For each runtime: its float file, the files of its own quantizer, and a bare way to run any of them."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import numpy
import peers  # noqa: F401  (switches OpenVINO's and NNCF's telemetry off)
import torch
from torch import Tensor, nn

os.environ["LITERT_TORCH_SHOW_PROGRESS"] = "no"
Run = Callable[[], numpy.ndarray]


def _float_onnx(model: nn.Module, x: Tensor, path: Path) -> None:
    torch.onnx.export(model, (x[:1],), path, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)


def onnxruntime_files(model: nn.Module, x: Tensor, folder: Path, is_transformer: bool) -> None:
    from onnxruntime import quantization as tool

    class Samples(tool.CalibrationDataReader):
        rest = iter(x.split(1))

        def get_next(self) -> dict[str, numpy.ndarray] | None:
            return next(({"x": each.numpy()} for each in self.rest), None)

    _float_onnx(model, x, folder / "float.onnx")
    tool.quant_pre_process(folder / "float.onnx", ready := folder / ".ready.onnx", skip_symbolic_shape=True)
    if is_transformer:
        tool.quantize_dynamic(ready, folder / "dynamic.onnx", op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    else:
        tool.quantize_static(
            ready, folder / "static.onnx", Samples(), per_channel=True, activation_type=tool.QuantType.QUInt8
        )
    ready.unlink()


def openvino_files(model: nn.Module, x: Tensor, folder: Path, is_transformer: bool) -> None:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    plain = openvino.convert_model(model, example_input=x[:1], input=[-1, *x.shape[1:]])
    openvino.save_model(plain, folder / "float.xml", compress_to_fp16=False)
    samples, kind = nncf.Dataset([each.numpy() for each in x.split(1)]), nncf.ModelType.TRANSFORMER
    quantized = nncf.quantize(plain, samples, subset_size=len(x), model_type=kind if is_transformer else None)
    openvino.save_model(quantized, folder / "static.xml", compress_to_fp16=False)


def litert_files(model: nn.Module, x: Tensor, folder: Path, is_transformer: bool) -> None:
    import litert_torch
    from litert_quantizer import quantizer, recipe

    litert_torch.convert(model, (x[:1],), enable_x64=True).export(plain := str(folder / "float.tflite"))
    tool = quantizer.Quantizer(plain, recipe.dynamic_wi8_afp32() if is_transformer else recipe.static_wi8_ai8())
    samples = {"serving_default": [{"args_0": each.numpy()} for each in x.split(1)]}
    ranges = tool.calibrate(samples, num_threads=torch.get_num_threads()) if tool.need_calibration else None
    result = tool.quantize(ranges, enable_progress_report=False)
    (folder / f"{'dynamic' if is_transformer else 'static'}.tflite").write_bytes(result.quantized_model)


def executorch_files(model: nn.Module, x: Tensor, folder: Path, is_transformer: bool) -> None:
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as tool
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    def save(module: nn.Module, name: str) -> None:
        edge = exir.to_edge_transform_and_lower(
            torch.export.export(module, (x[:1],)), partitioner=[XnnpackPartitioner()]
        )
        (folder / f"{name}.pte").write_bytes(edge.to_executorch().buffer)

    save(model, "float")
    scheme = tool.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_transformer)
    observed = prepare_pt2e(torch.export.export(model, (x[:1],)).module(), tool.XNNPACKQuantizer().set_global(scheme))
    for each in x.split(1):
        observed(each)
    save(convert_pt2e(observed), "dynamic" if is_transformer else "static")


def in_onnxruntime(path: Path, like: Tensor) -> Callable[[Tensor], Run]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return lambda x: lambda: session.run(None, {name: x.numpy()})[0]


def in_openvino(path: Path, like: Tensor) -> Callable[[Tensor], Run]:
    from qat.exporting.onnx.openvino import _SETTINGS, _openvino

    model = _openvino()[0].read_model(path)
    model.reshape(list(like.shape))
    settings = {**_SETTINGS, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = _openvino()[0].compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: lambda: request.infer([x.numpy()], share_inputs=True)[0]


def in_litert(path: Path, like: Tensor) -> Callable[[Tensor], Run]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=torch.get_num_threads())
    interpreter.allocate_tensors()
    (feed,), (result, *_) = interpreter.get_input_details(), interpreter.get_output_details()

    def on(x: Tensor) -> Run:
        scale, zero = feed["quantization"]  # The quantizer's files take int8, and that rounding is not timed.
        pieces = ((x / scale + zero).round().clamp(-128, 127) if scale else x).numpy().astype(feed["dtype"])[:, None]

        def run() -> numpy.ndarray:
            for piece in pieces:
                interpreter.set_tensor(feed["index"], piece)
                interpreter.invoke()
            return interpreter.get_tensor(result["index"])

        return run

    return on


def in_executorch(path: Path, like: Tensor) -> Callable[[Tensor], Run]:
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    held = program, program.load_method("forward")  # A method does not keep its program alive.
    return lambda x: lambda: [held[1].execute([each]) for each in x.split(1)][-1][0].numpy()


#: By runtime: what writes the float file and its quantizer's, and what opens a file. That gives, for an input, a
#: function to time. A file with a fixed batch size runs a larger batch sample by sample.
RUNTIMES = {
    "onnxruntime": (onnxruntime_files, in_onnxruntime),
    "openvino": (openvino_files, in_openvino),
    "litert": (litert_files, in_litert),
    "executorch": (executorch_files, in_executorch),
}
