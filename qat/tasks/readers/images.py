"""Decodes an image file of any depth, with or without transparency, into 8-bit RGB."""

from pathlib import Path

import numpy
from PIL import Image, ImageOps, ImageStat, TiffImagePlugin

from qat.support.errors import DataError, first_line
from qat.tasks.readers.folders import Formats

IMAGE_FORMATS = Formats(
    noun="images",
    common=(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif"),
    rare=(".jpe", ".mpo", ".apng", ".jp2", ".j2k", ".pbm", ".pnm", ".pfm", ".tga", ".pcx", ".dib", ".ico", ".qoi"),
    unreadable=(
        *(".heic", ".heif", ".hif", ".jxl", ".svg", ".psd", ".exr", ".hdr", ".dcm"),
        *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
    ),
    convert_to="JPEG or PNG",
)
#: Visible pixels that are brighter than this on average, out of 255, would be lost on white.
_LIGHT_INK = 192


def _range_of(values: numpy.ndarray, is_16_bit: bool) -> tuple[float, float]:
    """The values of black and of white."""
    low, high = float(values.min()), float(values.max())
    if is_16_bit:
        return 0, 255 if high <= 255 else 65535
    # 32-bit files declare no range. A usual one keeps the brightness, if it leaves the picture 16 shades.
    for white in (1, 255, 65535):
        if low >= 0 and high <= white and (low == high or high - low >= white / 16):
            return 0, white
    return low, high if high > low else low + 1


def _to_8_bits(image: Image.Image, file: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which leaves one flat colour."""
    values = numpy.asarray(image)
    is_tiff = isinstance(file, TiffImagePlugin.TiffImageFile)
    if is_tiff and image.mode == "I" and file.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1:  # type: ignore[attr-defined]
        values = values.view(numpy.uint32)  # Pillow reads unsigned pixels as signed.
    if not numpy.isfinite(values).all():
        raise ValueError("some pixels are NaN or infinite")
    black, white = _range_of(values, is_16_bit=image.mode != "F" and (image.mode != "I" or not is_tiff))
    scaled = (values.astype(numpy.float64) - black) * (255 / (white - black))
    return Image.fromarray(scaled.round().astype(numpy.uint8))


def _on_background(image: Image.Image) -> Image.Image:
    """The colour under transparent pixels is often that of the ink, so dropping the alpha would lose the picture."""
    image = image.convert("RGBA")
    visible = ImageStat.Stat(image.convert("L"), mask=image.getchannel("A"))
    is_light = visible.sum[0] > _LIGHT_INK * visible.count[0]
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)


def as_rgb(file: Image.Image, first_release: bool = False) -> Image.Image:
    image = ImageOps.exif_transpose(file)
    if first_release:
        if image.mode.startswith("I;16"):
            image = image.convert("I").point(lambda value: value / 257)
    elif image.mode.startswith(("I", "F")):
        image = _to_8_bits(image, file)
    elif image.has_transparency_data:
        image = _on_background(image)
    return image.convert("RGB")


def read_image(path: Path, first_release: bool = False) -> Image.Image:
    """The upright picture in RGB.

    Args:
        path: An image file.
        first_release: Drop transparency and clip 32-bit pixels, as when the first release trained a run.
    """
    try:
        with Image.open(path) as file:
            return as_rgb(file, first_release)
    except Exception as error:  # Each of Pillow's decoders has its own errors, down to SyntaxError and IndexError.
        raise DataError(f"{path} is not a readable image ({first_line(error)}). Remove or replace it.") from error
