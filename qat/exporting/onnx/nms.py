"""torchvision's non-maximum suppression, as ONNX's op."""

from collections.abc import Callable
from typing import Any

import numpy
import onnx_ir as ir
import torch
from onnxscript import opset21 as op

from qat.exporting.onnx.builder import Builder, has_one_use

_ALL = 2**31 - 1


def _constant(value: Any, dtype: Any = numpy.int64) -> Any:
    return op.Constant(value=ir.tensor(numpy.array(value, dtype)))


def _nms(dets: Any, scores: Any, iou_threshold: float) -> Any:
    """ONNX's op takes a batch of images and of classes, and gives (image, class, box) for each box that it keeps."""
    batched = op.Unsqueeze(dets, _constant([0])), op.Unsqueeze(scores, _constant([0, 1]))
    kept = op.NonMaxSuppression(*batched, _constant([_ALL]), _constant([iou_threshold], numpy.float32))
    return op.Gather(kept, _constant(2), axis=1)


def lowerings() -> dict[Any, Callable[..., Any]]:
    """The op exists only once torchvision is imported."""
    return {torch.ops.torchvision.nms.default: _nms} if hasattr(torch.ops.torchvision, "nms") else {}


def stop_early(graph: ir.Graph) -> None:
    """A detector keeps the first few boxes. The op's time grows with all that it keeps, so it stops there."""
    for node in [node for node in graph if node.op_type == "NonMaxSuppression"]:
        (gather,) = node.outputs[0].consumers()
        readers = gather.outputs[0].consumers()
        if not has_one_use(gather.outputs[0]) or readers[0].op_type != "Slice":
            continue
        bounds: list[Any] = [each and ir.convenience.get_const_tensor(each) for each in readers[0].inputs[1:3]]
        if all(each is not None and (each.numpy() >= 0).all() for each in bounds):
            node.replace_input_with(2, Builder(node).indices([min(bounds[1].numpy().item(), _ALL)]))
