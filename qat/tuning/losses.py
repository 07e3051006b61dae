"""How far a model's outputs are from its teacher's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.engine.tracing.op_facts import MASK_LEVEL
from qat.support.errors import ConfigError
from qat.support.examples import Example
from qat.support.pytree import members, named_tensors, tensors_in


def real_tokens(x: Tensor, call: Example) -> Tensor:
    """Leaves the padding out of a result of (batch, tokens, features)."""
    mask = call.kwargs.get("attention_mask")
    if (answers := call.kwargs.get("decoder_input_ids")) is not None:
        # An answer that has ended is filled up with one token.
        is_filling = (answers == answers[:, -1:]).flip(1).cummin(1).values.flip(1)
        mask = call.kwargs.get("decoder_attention_mask", F.pad(~is_filling[:, 1:], (1, 0), value=True))
    is_by_token = isinstance(mask, Tensor) and x.dim() == 3 and mask.shape == x.shape[:2]
    return x[mask.bool().to(x.device)] if is_by_token and mask is not None else x


def class_rows(logits: Tensor) -> Tensor:
    """(predictions, classes). A segmenter has its classes on axis 1."""
    return (logits.movedim(1, -1) if logits.dim() > 3 else logits).flatten(0, -2).float()


def logits_path(model: nn.Module, output: Any) -> tuple[Any, ...] | None:
    """Where the output has class scores, if that is known. The model must call them `logits`, or have `num_classes`."""
    if getattr(getattr(model, "config", None), "problem_type", None) in ("regression", "multi_label_classification"):
        return None
    path, scores = ("logits",), (members(output) or {}).get("logits")
    if isinstance(output, Tensor) and output.dim() == 2 and output.shape[1] == getattr(model, "num_classes", None):
        path, scores = (), output  # type: ignore[assignment]
    return path if isinstance(scores, Tensor) and scores.dim() > 1 and class_rows(scores[:1]).shape[1] > 1 else None


def _divergence(logits: Tensor, target: Tensor) -> Tensor:
    ours, theirs = (class_rows(each).log_softmax(-1) for each in (logits, target))
    # A masked class is -inf on both sides.
    return (theirs.exp() * torch.where(theirs.isneginf(), 0, theirs - ours)).sum() / max(len(ours), 1)


def loss_between(output: Any, target: Any, call: Example, logits: tuple[Any, ...] | None) -> Tensor:
    """The KL divergence for the tensor at the path `logits`, and the relative squared error for all else."""
    got, expected = ({path: real_tokens(x, call) for path, x in named_tensors(each)} for each in (output, target))
    if logits not in got or logits not in expected or logits is None:
        return distance(got, expected)
    if not logits:
        # A bare tensor may hold independent scores or a regression, whose common shift a softmax would not see.
        return _divergence(got[()], expected[()]) + distance(got, expected)
    loss = _divergence(got.pop(logits), expected.pop(logits))
    # What comes with logits is either a prediction too, as a detector's boxes are, or only a step on the way.
    others = [
        path
        for path, x in got.items()
        if x.is_floating_point() and x.dim() and path in expected and "hidden_state" not in str(path[0])
    ]
    return loss + distance([got[p] for p in others], [expected[p] for p in others]) if others else loss


def distance(output: Any, target: Any) -> Tensor:
    """`sum((output - target)²) / sum((target - mean(target))²)`, averaged over the output tensors."""
    # Outputs that exist in training only, such as an auxiliary head's, come last.
    pairs = zip(tensors_in(output), tensors_in(target), strict=False)
    errors = []
    for got, expected in pairs:
        if got.is_floating_point() and got.shape == expected.shape and got.dim():
            # Masked logits would swamp the variance.
            masked = (expected <= MASK_LEVEL) & ((got - expected).abs() < 1e-2 * expected.abs())
            kept = expected.isfinite() & ~masked
            expected = torch.where(kept, expected.float(), 0)
            # A single value has no variance, so it is not centred.
            centre = expected.sum() / kept.sum().clamp(min=1) * (expected.numel() > 1)
            spread = torch.where(kept, expected - centre, 0).square().sum()
            errors.append(torch.where(kept, got.float() - expected, 0).square().sum() / spread.clamp(min=1e-12))
    if not errors:
        raise ConfigError(
            "Distillation found no output that holds predictions. Quantize a submodule that returns them, or turn "
            "distillation off."
        )
    return torch.stack(errors).mean()
