"""Reads the boxes of a COCO annotation file."""

import warnings
from pathlib import Path
from typing import NamedTuple

import pydantic

from qat.support.errors import DataError
from qat.tasks.readers.tables import read_text


class _Image(pydantic.BaseModel):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(pydantic.BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[pydantic.FiniteFloat, pydantic.FiniteFloat, pydantic.FiniteFloat, pydantic.FiniteFloat]
    iscrowd: bool = False


class _Category(pydantic.BaseModel):
    id: int
    name: str = pydantic.Field(coerce_numbers_to_str=True)


class _File(pydantic.BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class Box(NamedTuple):
    category: str
    #: Left, top, right and bottom, in pixels.
    corners: tuple[float, float, float, float]
    is_crowd: bool


class Picture(NamedTuple):
    name: str
    path: Path
    #: Its width and height, as far as the file says.
    size: tuple[int | None, int | None]
    boxes: list[Box]


def _parsed(path: Path) -> _File:
    try:
        return _File.model_validate_json(read_text(path, setting=None))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise DataError(
            f"{path} is not a COCO annotation file: {place and f'{place}: '}{first['msg']}. It needs images, "
            "categories, and annotations with a bbox of [x, y, width, height]."
        ) from None


def _folder_of_images(path: Path, given: Path | None, first: str) -> Path:
    """COCO itself keeps the images of `annotations/instances_train2017.json` in `train2017/`."""
    split = path.stem.rpartition("_")[2]
    roots = (path.parent, path.parent.parent) if given is None else (given,)
    tried = [root / inner for root in roots for inner in ("", split, "images", f"images/{split}", "data")]
    if (found := next((folder for folder in tried if (folder / first).is_file()), None)) is None:
        raise DataError(f"{first}, the first image of {path}, is not under {roots[0]}. Set data.images to its folder.")
    return found


def read_coco(path: Path, images: Path | None) -> tuple[list[str], list[Picture]]:
    """The names of the categories, in the order of their ids, and the pictures."""
    file = _parsed(path)
    if not file.images or not file.categories:
        raise DataError(f"{path} has no {'categories' if file.images else 'images'}.")
    names = [image.file_name.replace("\\", "/") for image in file.images]
    folder = _folder_of_images(path, images, names[0])
    pictures = {
        str(image.id): Picture(name, folder / name, (image.width, image.height), [])
        for image, name in zip(file.images, names, strict=True)
    }
    categories = {each.id: each.name for each in sorted(file.categories, key=lambda each: each.id)}
    if len(pictures) < len(file.images) or len(categories) < len(file.categories):
        raise DataError(f"{path} gives one id to several images or categories. Number them anew.")
    if missing := next((each.path for each in pictures.values() if not each.path.is_file()), None):
        raise DataError(f"{path} lists {missing}, which is not there. Add it, or take it out.")
    empty = 0
    for index, each in enumerate(file.annotations):
        if str(each.image_id) not in pictures or each.category_id not in categories:
            raise DataError(f"{path}: annotation {index} names an image or a category that the file does not list.")
        x, y, width, height = each.bbox
        if min(width, height) > 0:
            corners = (x, y, x + width, y + height)
            pictures[str(each.image_id)].boxes.append(Box(categories[each.category_id], corners, each.iscrowd))
        empty += min(width, height) <= 0
    if empty:
        warnings.warn(f"{path}: {empty} boxes have no area, and are left out.", stacklevel=1)
    return list(dict.fromkeys(categories.values())), list(pictures.values())
