"""The only module that calls torch's private oneDNN and int8 CPU kernels.

They are tried once, and used only if they give the right result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.fast.compiled import Kernel

#: Below this many multiplications, the cost of calling a kernel outweighs what it saves.
WORTH_A_KERNEL = 1 << 22
_UNQUANTIZED: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")


class Codes(NamedTuple):
    """A quantized activation: uint8 values, a scale and a zero point. It stands for `(values - zero) * scale`."""

    values: Tensor
    scale: float
    zero: int


#: Holds a weight's packed form, under what that was packed for.
Packed = dict[object, Tensor]


def _packed(kept: Packed | None, key: object, pack: Callable[[], Tensor]) -> Tensor:
    """Only the latest form is kept, so that inputs of many sizes take no more memory."""
    if kept is None:
        return pack()
    if (found := kept.get(key)) is None:
        kept.clear()
        found = kept[key] = pack()
    return found


@functools.cache
def has_vnni() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def exact_peak() -> int:
    """The largest weight magnitude that cannot overflow. Without VNNI, pairs of products are summed in 16 bits."""
    return 128 if has_vnni() else 64


def applies(x: Tensor) -> bool:
    """Whether `x` is a plain fp32 tensor on the CPU, outside autocast and the compiler."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32 or type(x) is not Tensor:
        return False
    return bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu") and kernels_work()


@functools.cache
def beats_mkl() -> bool:
    """Whether oneDNN's float product is faster than torch's default, MKL.

    MKL uses AVX-512 on Intel's CPUs only, and so runs at half speed on AMD's.
    """
    return has_vnni() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def float_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`."""
    if torch.is_grad_enabled() or not beats_mkl():
        return F.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient.T @ x`. oneDNN copies its first operand to transpose it, so that is the smaller one."""
    if beats_mkl() and x.numel() < gradient.numel() - 2 * x.shape[1] * gradient.shape[1]:
        return float_product(x.t(), gradient.t()).t()
    return float_product(gradient.t(), x.t())


def _rescale(sums: Tensor, offset: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return (sums - offset).float() * scale + bias


_rescaled = Kernel(_rescale)


@functools.cache
def _int_mm_takes_uint8() -> bool:
    try:
        torch._int_mm(torch.ones(32, 32, dtype=torch.uint8), torch.ones(32, 32, dtype=torch.int8))
    except RuntimeError:  # As in torch 2.11.
        return False
    return True


def integer_product(
    codes: Codes, integers: Tensor, totals: Tensor, scale: Tensor, bias: Tensor | None, packed: Packed | None = None
) -> Tensor:
    """An int8 linear layer with an fp32 result.

    `codes` is (rows, inputs) and `integers` is (outputs, inputs). `totals` holds the sum of each row of `integers`,
    which corrects for the input's zero point.
    """
    # `_int_mm` needs no packing, but it is a plain loop without VNNI.
    if packed is not None or not (has_vnni() and _int_mm_takes_uint8()):
        ops, zeros = torch.ops.onednn, torch.zeros_like(totals, dtype=torch.long)
        weight = _packed(packed, None, lambda: ops.qlinear_prepack(integers, list(codes.values.shape)))
        return ops.qlinear_pointwise(*codes, weight, scale, zeros, bias, *_UNQUANTIZED)
    sums = torch._int_mm(codes.values, integers.t())
    bias = torch.zeros_like(scale) if bias is None else bias.detach()
    return _rescaled(sums, totals.int() * codes.zero, scale * codes.scale, bias)


def integer_convolution(
    codes: Codes,
    integers: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    *geometry: Sequence[int],
    packed: Packed | None = None,
) -> Tensor:
    """A 2-d convolution in fp32. `geometry` is stride, padding and dilation."""
    ops, zeros = torch.ops.onednn, torch.zeros(len(scale), dtype=torch.long)
    # The packing is the same for any scales, and reading each channel's would take as long as a small layer.
    settings = (codes.scale, codes.zero, *geometry, 1, list(codes.values.shape))
    weight = _packed(packed, str(settings), lambda: ops.qconv_prepack(integers, scale[:1], *settings))
    return ops.qconv_pointwise(*codes, weight, scale, zeros, bias, *geometry, 1, *_UNQUANTIZED)


@functools.cache
def kernels_work() -> bool:
    """Whether the kernels exist and are exact. The test uses the largest operands, which would show an overflow."""
    if not torch.cpu.get_capabilities().get("avx2"):
        return False
    peak, ones = exact_peak() - 1, torch.ones(32, dtype=torch.float32)
    codes, integers = torch.full((32, 64), 255, dtype=torch.uint8), torch.full((32, 64), peak, dtype=torch.int8)
    image, kernel = Codes(codes.view(2, 64, 4, 4), 1.0, 0), integers.view(32, 64, 1, 1)
    try:
        with torch.no_grad():
            results = (
                float_product(codes.float(), integers.float()),
                integer_product(Codes(codes, 1.0, 0), integers, ones, ones, None),
                integer_convolution(image, kernel, ones, None, [1, 1], [0, 0], [1, 1]),
            )
    except (AttributeError, RuntimeError):
        return False
    return all(bool((result == 64 * 255 * peak).all()) for result in results)
