"""Decodes an image file to the RGB pixels that a person who opens it would see."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from warmturn.errors import RequestError

# Pillow has many more decoders, and one of them starts Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"RIFF", b"GIF8")
_WHITE = (255, 255, 255)
# What turns an image upright, by the value of its EXIF orientation.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def stored_size(data: bytes) -> tuple[int, int]:
    """Return the width and height in a file's header, without decoding it, or raise RequestError.

    They are those from before any EXIF rotation.
    """
    with _opened(data) as image:
        return image.size


def decode(data: bytes) -> Image.Image:
    """Return a file's image, or its first frame, upright and in RGB. Raise RequestError if damaged.

    The file's content decides its format. Check `stored_size` first, since a small file may hold a
    huge image.
    """
    # Decoding a PNG skips the checksums of its pixels, so it could give wrong ones with no error.
    with _opened(data) as image:
        image.verify()
    with _opened(data) as image:
        image.load()
        return _to_rgb(image)


def encode(image: Image.Image) -> bytes:
    """Return a PNG file of an image that a program has opened or made, or raise RequestError."""
    file = io.BytesIO()
    try:
        _to_rgb(image).save(file, "PNG", compress_level=1)
    except (OSError, SyntaxError, ValueError) as error:  # Pillow reads its own file only now
        raise RequestError(f"it is damaged or truncated: {error}") from None
    return file.getvalue()


def _to_rgb(image: Image.Image) -> Image.Image:
    """Return a copy that is upright, has three 8-bit channels, and is white where it was clear."""
    transposition = _upright_transposition(image)
    if image.mode.startswith("I;16"):
        # `convert` would clip 16-bit grey, and leave nearly all of it white.
        levels = np.asarray(image).clip(0, 0xFFFF) >> 8
        image = Image.fromarray(levels.astype(np.uint8))
    if image.has_transparency_data:
        with_alpha = image.convert("RGBA")
        rgb = Image.new("RGB", image.size, _WHITE)
        rgb.paste(with_alpha, mask=with_alpha)
    else:
        rgb = image.convert("RGB")
    rgb.info.clear()  # or else the next reader of the EXIF data would rotate it again
    return rgb if transposition is None else rgb.transpose(transposition)


def _upright_transposition(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show an image whose EXIF data is malformed, and editors write such
        return None


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Open a file, and turn any failure to read it within the block into RequestError."""
    if not data.startswith(_SIGNATURES):
        raise RequestError("it is not a PNG, JPEG, WebP or GIF file" if data else "it is empty")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise RequestError("it is damaged or truncated: its header cannot be read") from None
    except Image.DecompressionBombError as error:
        raise RequestError(f"it has too many pixels: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise errors of many types
        raise RequestError(f"it is damaged or truncated: {error}") from None
