"""Turns an image's file into pixels."""

import PIL.Image

from warmturn.core import image_files
from warmturn.core.images import Image
from warmturn.errors import RequestError


def decode(image: Image) -> PIL.Image.Image:
    """Return the image upright and in RGB, or raise RequestError with its name."""
    try:
        pixels = image_files.decode(image.data)
    except RequestError as error:
        raise RequestError(f"{image.name}: {error}") from None
    if pixels.size != (image.width, image.height):
        raise RequestError(f"{image.name}: it is not of the size that was given for it")
    return pixels
