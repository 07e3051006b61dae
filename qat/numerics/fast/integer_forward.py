"""A quantized layer's forward pass on real int8 kernels, with the straight-through backward in float.

Both operands are exact integers, so the result is the simulation's. Only those integers are kept for backward.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.fast import onednn
from qat.numerics.fast.compiled import Kernel, flat, in_memory_order, shaped
from qat.numerics.fast.onednn import Codes
from qat.numerics.grid import HIGHEST, LOWEST, SCALE, to_integers
from qat.numerics.weights import as_rows

#: Stride, padding and dilation of a 2-d convolution. None stands for a linear layer.
Geometry = tuple[list[int], list[int], list[int]] | None
#: With VNNI, packing a weight for oneDNN pays only with this many output positions for each output channel.
_POSITIONS_PER_CHANNEL = 16
#: Without it, packing takes about as long as int8 saves on this many positions.
POSITIONS_FOR_PACKING = 512
#: Reading a float weight from memory takes as long as multiplying this many positions by it.
_POSITIONS_OF_A_READ = 16


class IntegerWeight(NamedTuple):
    """An int8 weight, with the sum and the scale of each of its rows."""

    values: Tensor
    totals: Tensor
    scale: Tensor
    #: Given if many calls will use this weight. It then holds oneDNN's packed form.
    packed: onednn.Packed | None = None


def _encode(x: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    integers = to_integers(x, grid[SCALE], grid[LOWEST], grid[HIGHEST])
    return (integers - grid[LOWEST]).to(torch.uint8), (x / grid[SCALE] - integers).abs().amax()


def _decode(codes: Tensor, scale_and_zero: Tensor) -> Tensor:
    return (codes.float() - scale_and_zero[1]) * scale_and_zero[0]


def _decode_rows(rows: Tensor, scale: Tensor) -> Tensor:
    return rows.float() * scale[:, None]


_encoded, _decoded = Kernel(_encode), Kernel(_decode, reads_bytes=True)
_decoded_rows = Kernel(_decode_rows, reads_bytes=True)


def worthwhile(x: Tensor, weight: Tensor, peak: int, is_kept: bool = False) -> bool:
    """Whether the int8 kernels apply to this layer, and would be faster than float.

    A narrow layer is limited by memory bandwidth, so converting its input would only slow it down. `is_kept` says that
    many calls will share the packed weight.
    """
    (outputs, inputs), size = weight.shape[:2], weight.numel()
    if not size >= 64 * outputs >= 2048:
        return False
    if weight.dtype != torch.float32 or not onednn.applies(x) or peak > onednn.exact_peak():
        return False
    positions = x.numel() // inputs
    if is_kept:
        return max(positions, _POSITIONS_OF_A_READ) * size >= 4 * onednn.WORTH_A_KERNEL and positions > 0
    if onednn.has_vnni():
        return positions * size >= onednn.WORTH_A_KERNEL
    # Without VNNI, int8 only doubles the speed of a product, and every weight must be packed.
    return positions >= POSITIONS_FOR_PACKING and positions * size >= 16 * onednn.WORTH_A_KERNEL


def encode(x: Tensor, grid: Tensor) -> Codes | None:
    """The uint8 form of an already fake-quantized `x`. None if it is off the grid, as after dropout, or holds a NaN."""
    scale, lowest, highest = grid[: HIGHEST + 1].tolist()
    if highest - lowest > 255:
        return None
    x = x if in_memory_order(x) is not None else x.contiguous()
    values, distance = _encoded(flat(x), grid[: HIGHEST + 1].detach())
    return Codes(shaped(values, x), scale, round(-lowest)) if distance < 1e-3 else None


def _patches(codes: Codes, kernel: torch.Size, geometry: Any) -> Tensor:
    """im2col: the input as (batch, height, width, taps x channels), which turns a convolution into a product."""
    stride, padding, dilation = geometry
    image = codes.values.permute(0, 2, 3, 1)
    if any(padding):
        image = F.pad(image, (0, 0, padding[1], padding[1], padding[0], padding[0]), value=codes.zero)
    for axis in (0, 1):
        image = image.unfold(axis + 1, (kernel[axis] - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
    return image.permute(0, 1, 2, 4, 5, 3).flatten(3)


def _multiply(codes: Codes, weight: IntegerWeight, bias: Any, geometry: Geometry) -> Tensor:
    integers, totals, scale, packed = weight
    values, rows = codes.values, integers
    if geometry is not None:
        positions = values[:, 0].numel() // (geometry[0][0] * geometry[0][1])
        if packed is not None or positions >= _POSITIONS_PER_CHANNEL * len(integers) or not onednn.has_vnni():
            return onednn.integer_convolution(codes, integers, scale, bias, *geometry, packed=packed)
        values, rows = _patches(codes, integers.shape[2:], geometry), integers.permute(0, 2, 3, 1).flatten(1)
    matrix = codes._replace(values=values.reshape(-1, values.shape[-1]).contiguous())
    output = onednn.integer_product(matrix, rows.contiguous(), totals, scale, bias, packed).view(*values.shape[:-1], -1)
    return output if geometry is None else output.permute(0, 3, 1, 2)


def _output(codes: Codes, weight: IntegerWeight, bias: Any, geometry: Geometry) -> Tensor:
    """The model may count on the memory format that the float op would give."""
    output = _multiply(codes, weight, bias, geometry)
    return output.contiguous() if codes.values.is_contiguous() and weight.values.is_contiguous() else output


class _Handle(torch.autograd.Function):
    """Zeros that take no memory and pass their gradient to `x`. They make second derivatives work without `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


class _IntegerLayer(torch.autograd.Function):
    """Runs forward in int8. Backward dequantizes the saved integers and runs in float."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Any, geometry: Geometry) -> Tensor:
        codes, integers = operands
        ctx.save_for_backward(codes.values, integers.values, integers.scale)
        ctx.grid, ctx.geometry, ctx.handles = codes[1:], geometry, (x, weight)
        return _output(codes, integers, bias, geometry).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        codes, integers, scale = ctx.saved_tensors
        x = shaped(_decoded(flat(codes), scale.new_tensor(ctx.grid)), codes)
        weight = shaped(_decoded_rows(as_rows(integers, integers), scale), integers)
        wanted = list(ctx.needs_input_grad[:3])
        if torch.is_grad_enabled():
            x, weight = x + ctx.handles[0], weight + ctx.handles[1]
        if ctx.geometry is not None:
            settings = (*ctx.geometry, False, [0, 0], 1, wanted)
            return *torch.ops.aten.convolution_backward(gradient, x, weight, [len(weight)], *settings), None, None
        rows = gradient.reshape(-1, len(weight))
        return (
            onednn.float_product(rows, weight.t()).view(x.shape) if wanted[0] else None,
            onednn.weight_gradient(rows, x.reshape(len(rows), -1)) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
            None,
        )


def handle(x: Tensor) -> Tensor:
    return _Handle.apply(x)


def integer_layer(
    x: Tensor, codes: Codes, weight: Tensor, integers: IntegerWeight, bias: Tensor | None, geometry: Geometry
) -> Tensor:
    """The layer's float output, from `codes`, the uint8 form of `x`. `weight` is the `handle` of the float weight."""
    if not torch.is_grad_enabled():
        return _output(codes, integers, bias, geometry)
    return _IntegerLayer.apply(handle(x), weight, bias, (codes, integers), geometry)
