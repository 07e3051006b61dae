"""The handler that turns quantizers and layers into marker nodes, for `torch.export` to record.

The markers carry no numbers. Each format makes both the int8 file and its float baseline out of them.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat.engine.ops.op import Op
from qat.engine.ops.recurrent import RecurrentCall
from qat.engine.ops.weighted import LayerCall, swap_output_axis
from qat.engine.planning.plan import Plan, Site
from qat.engine.simulation.handler import Handler, LayerOutput, Memory, Quantize
from qat.engine.simulation.weighted import equalized_input, with_outliers
from qat.exporting.capture.operands import Frozen
from qat.exporting.capture.taps import CHOICE, Taps
from qat.numerics.activations import round_to_own_grid
from qat.numerics.grid import HIGHEST, LOWEST, SCALE
from qat.support.pytree import map_tensors
from qat.support.torch_private import assume

DOMAIN = "qat"
#: The key under which `executions` counts recurrent calls. A site's id will not do, as those in float have no site.
_RECURRENCES = -1


def marker(kind: str, inputs: list[Tensor], shape: Any, **attributes: int) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{kind}",
        [x.detach() if _is_differentiated(x) else x for x in inputs],
        dict(attributes),
        dtype=torch.float32,
        shape=list(shape),
        version=1,
    )


def _is_differentiated(x: Tensor) -> bool:
    """Whether the model may take a gradient through this value, inside its `forward`."""
    return torch.is_grad_enabled() and x.requires_grad


class _WithSlope(torch.autograd.Function):
    """Gives a marker's result the gradient that the simulation has there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Tensor, slope: Tensor) -> Tensor:
        ctx.slope = slope
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient * ctx.slope, None, None


def read_marker(node: torch.fx.Node) -> tuple[str, dict[str, int]] | None:
    """A marker's kind and attributes. None for any other node."""
    if getattr(node.target, "namespace", "") != "onnx_symbolic" or node.kwargs.get("domain") != DOMAIN:
        return None
    settings: Any = node.kwargs
    return str(node.args[1]), dict(zip(settings["attr_keys"], settings["attr_ints"], strict=True))


class Marking(Handler):
    """Emits the markers `Activation`, `Linear`, `Embedding`, `Weight`, `Bias` and `Recurrent`.

    Any other op with a weight runs as itself on a `Weight` and a `Bias`, so a format needs only the float op for it.

    Args:
        frozen: The numbers of the same call, from `Freezing`.
        executions: Counts how often each site has run.
    """

    def __init__(self, frozen: Frozen, executions: Counter[int]) -> None:
        self.frozen, self.executions = frozen, executions

    def allows_unknown(self, op: Op) -> bool:
        # Libraries build their masks differently under export. The file is checked afterwards.
        return op.role != "weighted"

    def write_back(self, target: Tensor, result: Tensor) -> Tensor:
        target.copy_(result)
        return result

    def activation(self, quantizer: int, x: Tensor, memory: Memory = "shared") -> Tensor:
        return marker("Activation", [x], x.shape, quantizer=quantizer)

    def already_rounded(self, quantizer: int, x: Tensor) -> Tensor:
        rounded = self.activation(quantizer, x)  # A runtime picks an int8 kernel only where it sees each input's grid.
        return _WithSlope.apply(x, rounded, x.new_ones(())) if _is_differentiated(x) else rounded

    def layer(self, site: Site, call: LayerCall, may_fold: bool) -> LayerOutput:
        key = {"site": site.id, "execution": self.executions[site.id]}
        frozen = self.frozen.layers[site.id, self.executions[site.id]]
        self.executions[site.id] += 1
        x, shape = call.input, frozen.operands.weight.shape
        if frozen.operands.factors is not None and site.inputs:
            # The weight has absorbed the factors, so this layer reads the input without them.
            divided = marker("Activation", [x], x.shape, quantizer=site.inputs[0].quantizer, absorbed=1)
            slope = 1 / frozen.operands.factors.over(x) if _is_differentiated(x) else None
            x = divided if slope is None else _WithSlope.apply(x, divided, slope)
        if (rewrite := frozen.rewrite) is not None:
            assume(x.shape[1] == frozen.layer.shape[1])
            if rewrite.as_product:
                output = rewrite.multiply(x, lambda rows: marker("Linear", [rows], (rows.shape[0], shape[0]), **key))
            else:
                bias = None if frozen.operands.bias is None else marker("Bias", [], shape[:1], **key)
                output = rewrite.convolve(x, marker("Weight", [], shape, **key), bias)
            # The model may view the result, as it could a convolution's.
            output = rewrite.spread(output, x, frozen.layer.shape[0]).contiguous()
        elif call.is_product and _is_differentiated(x):
            # The backward pass needs the weight too.
            if site.status == "dynamic":
                x = equalized_input(x, frozen.operands.factors)
                x = _WithSlope.apply(x, round_to_own_grid(x.detach(), frozen.layer.by_row), x.new_ones(()))
            bias = None if frozen.operands.bias is None else marker("Bias", [], shape[:1], **key)
            output = call.run(x, marker("Weight", [], shape, **key), bias)
        elif call.is_product:
            assume(x.shape[-1] == shape[1])
            output = call.finish_product(marker("Linear", [x], (*x.shape[:-1], shape[0] // call.groups), **key))
        elif call.row.kind == "lookup" and not call.row.sums_rows:
            output = marker("Embedding", [x], (*x.shape, shape[1]), **key)
        else:
            stored_shape = list(shape)
            stored_shape[0], stored_shape[frozen.axis] = shape[frozen.axis], shape[0]
            weight = marker("Weight", [], stored_shape, **key)
            if frozen.axis != call.weight_axis:
                weight = swap_output_axis(weight, call.weight_axis, call.groups)
            bias = None if frozen.operands.bias is None else marker("Bias", [], shape[:1], **key)
            output = call.run_stored(x, weight, bias)
        return LayerOutput(
            with_outliers(output, call, frozen.operands.factors, frozen.operands.outlier_weight), frozen.folded
        )

    def recurrent(self, site: Site | None, call: RecurrentCall, quantize: Quantize) -> Any:
        """One marker for the whole op, in float too: torch would unroll it over the example's length."""
        x, lengths = call.input, call.batch_sizes
        if lengths:
            x = lengths.unpacked(x)
        elif call.batch_first:
            x = x.transpose(0, 1)
        for each in call.state:
            assume(each.shape[-2] == x.shape[-2])
        shapes: list[Any] = [list(each.shape) for each in call.state]
        if not call.is_cell:
            hidden_size = call.sweeps[0].matrices[1].shape[1]
            shapes.insert(0, [*x.shape[:-1], call.directions * hidden_size])
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::Recurrent",
            [x, *call.state, *([lengths.lengths] if lengths else [])],
            {"execution": self.executions[_RECURRENCES]},
            dtypes=[torch.float32] * len(shapes),
            shapes=shapes,
            version=1,
        )
        self.executions[_RECURRENCES] += 1
        if call.is_cell:
            return tuple(outputs) if call.kind == "lstm" else outputs[0]
        y = outputs[0]
        if lengths:
            y = y.flatten(0, 1)
        elif call.batch_first:
            y = y.transpose(0, 1)
        return y, *outputs[1:]


class MarkedTaps(Taps):
    """Emits a `Tap` marker beside each tap. The markers become extra outputs, so the model's own graph is as it was."""

    def __init__(self, plan: Plan, frozen: Frozen) -> None:
        super().__init__(plan, frozen.selects_boxes)
        self.frozen = frozen
        self.markers: dict[str, Tensor] = {}

    def _mark(self, key: str, x: Tensor, rounded: bool = False) -> Tensor:
        self.markers[key] = marker("Tap", [x], x.shape, index=len(self.markers), rounded=int(rounded))
        return x

    def rounded(self, key: str, quantizer: int, x: Tensor, inner: Handler) -> Tensor:
        rounded = self._mark(key, inner.activation(quantizer, x), rounded=True)
        if not _is_differentiated(x):
            return rounded
        grid, factors = self.frozen.grids[quantizer], self.frozen.factors.get(quantizer)
        levels = (x.detach() / (factors.over(x) * grid[SCALE] if factors else grid[SCALE])).round()
        return _WithSlope.apply(x, rounded, ((levels >= grid[LOWEST]) & (levels <= grid[HIGHEST])).float())

    def input(self, key: str, site: Site, x: Tensor) -> Tensor:
        return self._mark(key, x)

    def output(self, key: str, site: Site, x: Tensor, call: LayerCall | None) -> Tensor:
        return self._mark(key, x)

    def choose(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        map_tensors(lambda x: self._mark(self.key(CHOICE), x) if x.dtype == torch.float32 else x, args)
        return function(*args, **kwargs)
