"""The model as it was before quantization-aware training changed it. The export judges the result against that."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_OURS = "_qat"
#: This many values of a weight tell how it was drawn.
_SAMPLE = 1 << 20


def looks_untrained(model: nn.Module) -> bool:
    """Whether the weights look freshly initialized.

    Training moves a norm layer's gains away from 1, and other weights away from torch's default initialization.
    """
    weights = [w for module in model.modules() if isinstance(w := getattr(module, "weight", None), nn.Parameter)]
    weights = [weight for weight in weights if not nn.parameter.is_lazy(weight) and weight.dim() and weight.numel()]
    if gains := [weight for weight in weights if weight.dim() == 1]:
        return all(bool((gain == 1).all()) for gain in gains)
    return bool(weights) and all(map(_is_default_draw, weights))


def _is_default_draw(weight: Tensor) -> bool:
    """That is uniform within ±1/sqrt(fan-in), so the magnitudes have a mean of half that and a deviation of 0.29."""
    fan_in = weight[0].numel()
    shares = weight.detach()[: _SAMPLE // fan_in + 1].abs().float() * fan_in**0.5
    return bool(shares.max() <= 1.01 and (shares.mean() - 0.5).abs() <= 4 * 0.29 / shares.numel() ** 0.5)


def _tensors(root: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in (*root.named_parameters(), *root.named_buffers()) if not name.startswith(_OURS)}


class Original:
    """What training has done under quantization, and the weights from before that. These stay in the CPU's memory."""

    def __init__(self) -> None:
        #: Whether an optimizer has stepped with fake quantization on, and whether a teacher alone gave the loss.
        self.was_trained = self.was_distilled = False
        self.was_trained_in_float = False
        #: Until the first pass that could train with fake quantization on.
        self.is_waiting = True
        #: None until then, and if they are sharded.
        self.weights: dict[str, Tensor] | None = None

    def __deepcopy__(self, memo: Any) -> "Original":
        return copy.copy(self)  # The weights never change, so copies of the model share them.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "weights": None}

    def __copy__(self) -> "Original":
        vars(copied := Original()).update(vars(self))
        return copied

    def has_trained_weights(self, root: nn.Module) -> bool:
        return self.was_trained_in_float or not looks_untrained(root)

    def keep(self, root: nn.Module) -> None:
        self.is_waiting, tensors = False, _tensors(root)
        if all(type(x) in (Tensor, nn.Parameter) and not x.is_meta for x in tensors.values()):
            self.weights = {name: x.detach().to("cpu", copy=True) for name, x in tensors.items()}

    def before_step(self, root: nn.Module, quantized: bool) -> None:
        if not quantized:
            self.is_waiting, self.weights, self.was_trained_in_float = True, None, True
            return
        if self.is_waiting:
            self.keep(root)  # A compiled forward pass has not.
        self.was_trained = True

    def load(self, flags: Tensor | None) -> None:
        """Follows a state dict that was loaded. That of a float model has no flags."""
        self.was_trained, self.was_distilled = (False, False) if flags is None else map(bool, flags.tolist())
        self.is_waiting = not self.was_trained
        if self.is_waiting:
            self.weights = None

    def flags(self) -> Tensor:
        return torch.tensor([self.was_trained, self.was_distilled], dtype=torch.uint8)

    def differs_from(self, root: nn.Module) -> bool:
        """Whether there are original weights, and `root`, which is on the CPU, has others."""
        kept = self.weights or {}
        return any(name in kept and not torch.equal(x, kept[name].to(x.dtype)) for name, x in root.named_parameters())

    def has_moved(self, root: nn.Module) -> bool:
        """Whether the weights were trained quantized, by an optimizer or by other means."""
        return self.was_trained or self.differs_from(root)

    def is_baseline_for(self, root: nn.Module) -> bool:
        """Whether the original weights differ from those of `root`, and were trained ones."""
        if not self.differs_from(root):
            return False
        with self.swapped_into(root):
            return self.has_trained_weights(root)

    @contextmanager
    def swapped_into(self, root: nn.Module) -> Iterator[None]:
        """Gives a replica the original weights for the length of the block."""
        kept = self.weights or {}
        tensors = {name: (x, x.data) for name, x in _tensors(root).items() if name in kept}
        try:
            for name, (x, _) in tensors.items():
                x.data = kept[name].to(x.dtype, copy=True)
            yield
        finally:
            for x, data in tensors.values():
                x.data = data
