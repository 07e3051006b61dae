"""The one seam to torch's private CPU kernels. Each is tried once, and is used only if it gives the right result."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

#: Below this many multiplications, the cost of calling a kernel outweighs what it saves.
WORTH_A_KERNEL = 1 << 22


def applies(x: Tensor) -> bool:
    """Whether `x` is a plain fp32 tensor on the CPU, outside autocast and the compiler."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32 or type(x) is not Tensor:
        return False
    return torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu") and kernels_work()


def float_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, with no gradient. On AMD's CPUs, torch's own product runs at half this speed."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient.T @ x`. The kernel copies its first operand to transpose it, so that is the smaller one."""
    if torch.is_grad_enabled():
        return gradient.t() @ x
    if x.numel() < gradient.numel() - 2 * x.shape[1] * gradient.shape[1]:
        return float_product(x.t(), gradient.t()).t()
    return float_product(gradient.t(), x.t())


def integer_product(codes: Tensor, integers: Tensor) -> Tensor:
    """uint8 `codes @ integers.T` for int8 `integers`, in int32."""
    return torch._int_mm(codes, integers.t())


def integer_convolution(
    codes: Tensor,
    step: float,
    zero: int,
    integers: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    *geometry: Sequence[int],
) -> Tensor:
    """The 2-d convolution of `(codes - zero) * step`, in fp32. `geometry` is stride, padding and dilation."""
    ops = torch.ops.onednn
    packed = ops.qconv_prepack(integers, scale, step, zero, *geometry, 1, list(codes.shape))
    zeros = torch.zeros(len(scale), dtype=torch.long)
    unquantized: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
    return ops.qconv_pointwise(codes, step, zero, packed, scale, zeros, bias, *geometry, 1, *unquantized)


@functools.cache
def kernels_work() -> bool:
    """Without VNNI, integer products are slow or saturate. The largest operands would show the second."""
    try:
        codes, integers = torch.full((32, 64), 255, dtype=torch.uint8), torch.full((32, 64), 127, dtype=torch.int8)
        image, kernel = codes.view(2, 64, 4, 4), integers.view(32, 64, 1, 1)
        results = (
            float_product(codes.float(), integers.float()),
            integer_product(codes, integers),
            integer_convolution(
                image, 1.0, 0, kernel, torch.ones(32, dtype=torch.float32), None, [1, 1], [0, 0], [1, 1]
            ),
        )
        return torch.cpu._is_vnni_supported() and all(bool((result == 64 * 255 * 127).all()) for result in results)
    except (AttributeError, RuntimeError):
        return False
