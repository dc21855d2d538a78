"""Image files as people save them, and damaged ones."""

import random

import numpy as np
import pytest
from image_messages import file_of, noise
from PIL import ExifTags, Image, ImageOps

from warmturn.core.image_files import decode, encode, stored_size
from warmturn.errors import RequestError

RED = (200, 30, 30)
WHITE = (255, 255, 255)
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def plain(mode="RGB", colour=RED):
    return Image.new(mode, (24, 16), colour)


def colour_of(data):
    image = decode(data)
    assert (image.mode, image.size) == ("RGB", (24, 16))
    return image.getpixel((12, 8))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        *((file_of(plain(), format), RED) for format in FORMATS),
        (file_of(plain(), "JPEG", progressive=True), RED),
        (file_of(plain().convert("CMYK"), "JPEG"), RED),
        (file_of(plain().quantize()), RED),
        (file_of(plain("1", 1)), WHITE),
        (file_of(plain("L", 90), "JPEG"), (90, 90, 90)),
        (file_of(plain("I;16", 90 * 257)), (90, 90, 90)),
        (encode(plain("I", 90)), (90, 90, 90)),  # as Pillow makes of an array of integers
        # What is clear is white, whatever colour lies under it.
        (file_of(plain("RGBA", (0, 0, 0, 0))), WHITE),
        (file_of(plain("RGBA", (0, 0, 0, 128)), "WEBP", lossless=True), (127, 127, 127)),
        (file_of(plain("LA", (0, 0))), WHITE),
        (file_of(plain().quantize(), transparency=0), WHITE),
        (file_of(plain().quantize(), "GIF", transparency=0), WHITE),
        # Of several frames, the first is shown. Phones save such JPEG files.
        *(
            (file_of(plain(), format, save_all=True, append_images=[plain(colour="blue")]), RED)
            for format in ("GIF", "WEBP", "PNG", "MPO")
        ),
    ],
    ids=lambda _: "",
)
def test_a_file_has_the_colour_that_a_viewer_shows(data, colour):
    assert colour_of(data) == pytest.approx(colour, abs=4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_an_image_is_turned_upright_once(format, tmp_path):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        data = file_of(noise(orientation), format, exif=exif)
        (tmp_path / "photo").write_bytes(data)
        with Image.open(tmp_path / "photo") as opened:
            wanted = ImageOps.exif_transpose(opened)
            assert np.array_equal(decode(encode(opened)), wanted)
        assert stored_size(data) == (48, 32)
        assert np.array_equal(decode(data), wanted)
        assert np.array_equal(ImageOps.exif_transpose(decode(data)), wanted)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_malformed_exif_data_is_ignored():
    for exif in (b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f"):
        assert colour_of(file_of(plain(), "JPEG", exif=exif)) == pytest.approx(RED, abs=4)


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_refused(format):
    data = file_of(noise(0), format)
    for length in range(4, len(data) - 8, 37):
        with pytest.raises(RequestError, match="damaged or truncated"):
            decode(data[:length])


def test_no_flipped_bit_changes_a_png_unnoticed():
    image = noise(0)
    choose = random.Random(0)
    for _ in range(200):
        data = bytearray(file_of(image))
        data[choose.randrange(len(data) - 12)] ^= 1 << choose.randrange(8)  # any but the end mark
        with pytest.raises(RequestError):
            decode(bytes(data))


@pytest.mark.parametrize("format", FORMATS)
def test_any_damage_gives_an_image_or_a_request_error(format):
    whole = file_of(noise(0, 16, 16), format)
    choose = random.Random(format)
    refused = 0
    for _ in range(100):
        data = bytearray(whole)
        for _ in range(3):
            data[choose.randrange(len(data))] = choose.randrange(256)
        try:
            if max(stored_size(bytes(data))) < 1000:
                assert decode(bytes(data)).mode == "RGB"
        except RequestError:
            refused += 1
    assert refused


def test_other_formats_are_not_opened():
    for data in (file_of(plain(), "EPS"), file_of(plain(), "TIFF"), b"<svg/>"):
        with pytest.raises(RequestError, match="not a PNG, JPEG, WebP or GIF file"):
            decode(data)
