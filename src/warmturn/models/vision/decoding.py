"""Turns an image's file into pixels."""

from io import BytesIO

import PIL.Image
import PIL.ImageOps

from warmturn.core.images import Image
from warmturn.errors import RequestError

# Pillow's names. It knows many more, some of which run other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def decode(image: Image) -> PIL.Image.Image:
    """Return the first frame, upright and in RGB, as transformers' `load_image` does."""
    try:
        with PIL.Image.open(BytesIO(image.data), formats=FORMATS) as opened:
            pixels = PIL.ImageOps.exif_transpose(opened).convert("RGB")
    except Exception as error:  # decoders raise errors of many types
        raise RequestError(f"{image.name} is damaged: {error}") from error
    if pixels.size != (image.width, image.height):
        raise RequestError(f"{image.name} is damaged: it is not of the size that its header gives")
    return pixels
