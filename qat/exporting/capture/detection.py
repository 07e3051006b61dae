"""torchvision's detection helpers that branch or loop on the number of boxes, written so that they do neither.

While a model is captured, these take their places. Each computes what the original does, for any number of boxes.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.exporting.capture.free_len import namespaces_of


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Moves each class's boxes to a region of their own, so that one suppression does for all."""
    extent = torch.cat((boxes.abs().flatten(), boxes.new_zeros(1))).amax(0)
    apart = boxes + idxs.to(boxes.dtype)[:, None] * (2 * extent + 1)
    return torch.ops.torchvision.nms(apart, scores, iou_threshold)


def _decode(coder: Any, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    decoded = coder.decode_single(rel_codes, torch.cat(list(boxes)))
    return decoded.unflatten(1, (rel_codes.shape[1] // 4, 4))


def _batch_images(transform: Any, images: list[Tensor], size_divisible: int = 32) -> Tensor:
    sides = [images[0].shape[axis] for axis in (1, 2)]
    for image in images[1:]:
        sides = [torch.sym_max(side, other) for side, other in zip(sides, image.shape[1:], strict=True)]
    height, width = ((side + size_divisible - 1) // size_divisible * size_divisible for side in sides)
    return torch.stack([F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images])


def _stretching(start: Tensor, end: Tensor, size: int, pixels: int) -> Tensor:
    """(boxes, pixels, size): the weights that stretch `size` values bilinearly from each start to its end."""
    offsets, lengths = torch.arange(pixels) - start[:, None], (end - start + 1).clamp(min=1)[:, None]
    sources = ((offsets + 0.5) * (size / lengths) - 0.5).clamp(0, size - 1)
    inside = (offsets >= 0) & (offsets <= (end - start)[:, None])
    return (1 - (sources[..., None] - torch.arange(size)).abs()).clamp(min=0) * inside[..., None]


def _paste_masks(masks: Tensor, boxes: Tensor, img_shape: tuple[int, int], padding: int = 1) -> Tensor:
    size = masks.shape[-1] + 2 * padding
    centres, halves = (
        (boxes[:, 2:] + boxes[:, :2]) * 0.5,
        (boxes[:, 2:] - boxes[:, :2]) * 0.5 * (size / masks.shape[-1]),
    )
    starts, ends = (centres - halves).long().float(), (centres + halves).long().float()
    rows, columns = (_stretching(starts[:, i], ends[:, i], size, img_shape[1 - i]) for i in (1, 0))
    return torch.bmm(torch.bmm(rows, F.pad(masks[:, 0], (padding,) * 4)), columns.transpose(1, 2))[:, None]


#: By the module or class that has the original, and its name there.
_STAND_INS = {
    ("torchvision.ops.boxes", None, "batched_nms"): _batched_nms,
    ("torchvision.models.detection._utils", "BoxCoder", "decode"): _decode,
    ("torchvision.models.detection.transform", "GeneralizedRCNNTransform", "batch_images"): _batch_images,
    ("torchvision.models.detection.transform", None, "paste_masks_in_image"): _paste_masks,
}


@contextmanager
def traceable_detection(network: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for (module, kind, name), stand_in in _STAND_INS.items() if "torchvision" in sys.modules else ():
            home = getattr(sys.modules[module], kind) if kind else sys.modules[module]
            original = getattr(home, name)
            undo.callback(setattr, home, name, original)
            setattr(home, name, stand_in)
            # The model's own files may have imported the function by name.
            for space in () if kind else (vars(sys.modules["torchvision.ops"]), *namespaces_of(network)):
                if space.get(name) is original:
                    undo.callback(space.__setitem__, name, original)
                    space[name] = stand_in
        yield
