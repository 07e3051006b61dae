"""A generated detection data set: squares, discs and triangles on noise, with COCO annotations."""

import json
import random
from pathlib import Path

import numpy
from PIL import Image, ImageDraw

CLASSES = ("square", "disc", "triangle")


def picture(chance: random.Random) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    width, height = chance.randint(128, 192), chance.randint(128, 192)
    noise = numpy.random.default_rng(chance.getrandbits(32)).integers(0, 90, (height, width, 3), numpy.uint8)
    image, found = Image.fromarray(noise), []
    draw = ImageDraw.Draw(image)
    # One shape to a quarter of the picture, so that none hides another.
    for quarter in chance.sample(range(4), chance.randint(1, 3)):
        side, label = chance.randint(36, 62), chance.randrange(len(CLASSES))
        x = quarter % 2 * width // 2 + chance.randint(0, width // 2 - side)
        y = quarter // 2 * height // 2 + chance.randint(0, height // 2 - side)
        colour = tuple(chance.randint(110, 255) for _ in range(3))
        if CLASSES[label] == "triangle":
            draw.polygon([(x, y + side), (x + side, y + side), (x + side // 2, y)], colour)
        else:
            (draw.ellipse if CLASSES[label] == "disc" else draw.rectangle)((x, y, x + side, y + side), colour)
        found.append((label + 1, [x, y, side, side]))
    return image, found


def write(folder: Path, name: str, count: int) -> Path:
    """Writes the pictures into `folder/name`, and returns the file with their annotations."""
    chance, images, annotations = random.Random(name), [], []
    (folder / name).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image, found = picture(chance)
        image.save(folder / name / f"{index}.png")
        images.append({"id": index, "file_name": f"{name}/{index}.png", "width": image.width, "height": image.height})
        annotations += [{"image_id": index, "category_id": label, "bbox": box} for label, box in found]
    categories = [{"id": index, "name": each} for index, each in enumerate(CLASSES, 1)]
    path = folder / f"{name}.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path
