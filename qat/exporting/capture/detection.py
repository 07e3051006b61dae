"""torchvision's detection helpers that branch or loop on the number of boxes or on sizes, written to do neither.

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
    extent = F.pad(boxes.abs().flatten(), (0, 1)).amax(0)
    apart = torch.addcmul(boxes, idxs.to(boxes.dtype)[:, None], 2 * extent + 1)
    return torch.ops.torchvision.nms(apart, scores, iou_threshold)


def _decode(coder: Any, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    decoded = coder.decode_single(rel_codes, torch.cat(list(boxes)))
    return decoded.unflatten(1, (rel_codes.shape[1] // 4, 4))


def _resize(image: Tensor, shortest: int, longest: int, target: Any = None, fixed_size: Any = None) -> Any:
    """A file takes no targets, so they stay as they are."""
    sides = image.shape[-2:]
    scale = torch.sym_min(shortest / torch.sym_min(*sides), longest / torch.sym_max(*sides))
    size = [torch.sym_int(side * scale) for side in sides] if fixed_size is None else fixed_size[::-1]
    return F.interpolate(image[None], size, mode="bilinear", align_corners=False)[0], target


def _batch_images(transform: Any, images: list[Tensor], size_divisible: int = 32) -> Tensor:
    sides: list[Any] = [images[0].shape[axis] for axis in (1, 2)]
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
    product = torch.ops.aten.bmm  # Not `torch.bmm`, which the plan would have to know.
    return product(product(rows, F.pad(masks[:, 0], (padding,) * 4)), columns.transpose(1, 2))[:, None]


#: By the module or class that has the original, and its name there.
_STAND_INS = {
    ("torchvision.ops.boxes", None, "batched_nms"): _batched_nms,
    ("torchvision.models.detection._utils", "BoxCoder", "decode"): _decode,
    ("torchvision.models.detection.transform", "GeneralizedRCNNTransform", "batch_images"): _batch_images,
    ("torchvision.models.detection.transform", None, "_resize_image_and_masks"): _resize,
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
