"""What `torch.export` cannot trace as the model writes it, in a form that it can."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = tuple(getattr(F, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in "123")


def _inverse_stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    """Overlap-add as one transposed convolution, whose kernel is the windowed inverse DFT."""
    if return_complex:
        return NotImplemented
    hop, bins = hop_length or n_fft // 4, torch.arange(n_fft // 2 + 1)
    window = torch.ones(win_length or n_fft) if window is None else window
    window = F.pad(window, ((n_fft - len(window)) // 2, (n_fft - len(window) + 1) // 2))
    angles = (bins[:, None] * torch.arange(n_fft) % n_fft) * (2 * math.pi / n_fft)
    # Each bin but the first, and the last of an even size, stands for its mirror image too.
    gains = torch.where(2 * bins % n_fft == 0, 1.0, 2.0)[:, None] * window / (n_fft**0.5 if normalized else n_fft)
    kernel = torch.cat((angles.cos() * gains, -angles.sin() * gains))[:, None]
    pairs = torch.view_as_real(input)
    pairs = (pairs if input.dim() == 3 else pairs[None])[:, : len(bins)]
    signal = F.conv_transpose1d(torch.cat((pairs[..., 0], pairs[..., 1]), dim=1), kernel, stride=hop)[:, 0]
    envelope = F.conv_transpose1d(torch.ones_like(pairs[:1, :1, :, 0]), window.square()[None, None], stride=hop)[:, 0]
    start = n_fft // 2 if center else 0
    end = signal.shape[1] - start if length is None else start + length
    signal, envelope = (F.pad(x, (0, 0 if length is None else length))[:, start:end] for x in (signal, envelope))
    signal = signal / envelope.clamp(min=1e-11)
    return signal if input.dim() == 3 else signal[0]


class Rewriting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.istft, Tensor.istft) and (signal := _inverse_stft(*args, **kwargs)) is not NotImplemented:
            return signal
        if func in _CONVOLUTIONS:
            # No format has a free number of groups, so a size that serves as one is fixed.
            args = [int(each) if isinstance(each, torch.SymInt) else each for each in args]
            kwargs = {key: int(each) if isinstance(each, torch.SymInt) else each for key, each in kwargs.items()}
        return func(*args, **kwargs)


def with_backward_inlined(run: Callable[[Sequence[Tensor]], Any], tensors: Sequence[Tensor]) -> Any:
    """Runs a function that calls `torch.autograd.grad`, whose saved tensors `torch.export` would lose track of.

    It is traced below autograd first, where a backward pass is just more ops. The exporter then records those.
    """
    # Formats lack the ops that only backward passes use.
    backward = {op: rule for op, rule in torch.export.default_decompositions().items() if "backward" in str(op)}
    with disable_proxy_modes_tracing():
        graph = make_fx(lambda *inputs: run(inputs), backward)(*tensors)
    with torch.no_grad():
        return graph(*tensors)
