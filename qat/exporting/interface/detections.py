"""Detectors in torchvision's convention: a list of images in, and for each a dict of boxes, scores and labels out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qat.support.examples import Example
from qat.support.pytree import map_tensors, tensors_in

#: Two detections of one label are of the same object from this intersection over union on.
_SAME_OBJECT = 0.5


def are_detections(result: Any) -> bool:
    is_list = isinstance(result, list | tuple) and bool(result)
    return is_list and all(isinstance(each, Mapping) and {"boxes", "scores"} <= each.keys() for each in result)


def images_apart(call: Example) -> list[Example]:
    """A call for each image, if the call's tensors are one list of images. Otherwise there are none."""
    tensors = tensors_in(call)
    arguments: dict[Any, Any] = {**dict(enumerate(call.args)), **call.kwargs}
    for key, value in arguments.items():
        if isinstance(value, list | tuple) and len(value) == len(tensors) and all(isinstance(x, Tensor) for x in value):
            if isinstance(key, str):
                return [call._replace(kwargs={**call.kwargs, key: [image]}) for image in value]
            return [call._replace(args=(*call.args[:key], [image], *call.args[key + 1 :])) for image in value]
    return []


def calls_by_image(call: Example) -> list[Example]:
    """For a detector's file: a call for each image, be they listed or stacked. Empty if the call has one as it is."""
    if len(tensors := tensors_in(call)) == 1 and tensors[0].dim() == 4:
        return images_apart(map_tensors(list, call))
    return calls if len(calls := images_apart(call)) > 1 else []


def takes_one_image(call: Example, result: Any) -> bool:
    return len(images_apart(call)) == 1 and are_detections(result) and len(result) == 1


def _scores_by_object(variants: Sequence[Mapping[str, Tensor]]) -> Tensor:
    """(variants, objects): the score that each variant gives each object that any has found, or 0."""
    from torchvision.ops import box_iou

    boxes, labels, table = torch.empty(0, 4), torch.empty(0), torch.zeros(len(variants), 0)
    for row, found in enumerate(variants):
        own = found.get("labels", torch.zeros_like(found["scores"])).float()
        overlaps = box_iou(found["boxes"].float(), boxes).nan_to_num(1.0) * (own[:, None] == labels)
        new = []
        for index, overlap in enumerate(overlaps):
            if len(overlap) and overlap[best := int(overlap.argmax())] >= _SAME_OBJECT:
                table[row, best], overlaps[:, best] = found["scores"][index], 0
            else:
                new.append(index)
        boxes, labels = torch.cat((boxes, found["boxes"][new].float())), torch.cat((labels, own[new]))
        table = torch.cat((table, torch.zeros(len(variants), len(new))), dim=1)
        table[row, table.shape[1] - len(new) :] = found["scores"][new].float()
    return table


def comparable(*results: Any) -> Sequence[Any]:
    """Results of one call, in a form that can be compared value by value. Only detections need that.

    The slightest change reorders them, and adds or drops some. So each becomes the scores of the same objects.
    """
    if not all(map(are_detections, results)):
        return results
    table = torch.cat([_scores_by_object(variants) for variants in zip(*results, strict=True)], dim=1)
    return [{"scores": scores} for scores in table]
