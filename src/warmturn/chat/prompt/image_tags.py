"""The tags that stand for images in a message's text, from its adaptation to its rendering.

A tag is a lone surrogate, which no client's text has, and then the image's key. So every step that
joins, moves or compares messages does the same with their images, without knowing of them.
"""

import re
from collections.abc import Sequence
from typing import Any

from warmturn.chat.conversation import ImagePart

# Stamps are taken from the other end of the surrogates: see `tokens/markers.py`.
_IN_TEXT = "\udfff"  # the image is to be written where the tag is
_AS_PART = "\udffe"  # the template was given the image as a part, and writes a marker for it
_KEY = "([0-9a-f]{64})"

TAG_IN_TEXT = re.compile(_IN_TEXT + _KEY)
TAG_OF_PART = re.compile(_AS_PART + _KEY)
_ANY_TAG = re.compile(f"[{_IN_TEXT}{_AS_PART}]{_KEY}")


def tagged_parts(parts: Sequence[str], images: Sequence[ImagePart]) -> list[str]:
    """Return a message's parts with a tag in each that is an image."""
    tagged = list(parts)
    for image in images:
        tagged[image.part] = _IN_TEXT + image.key
    return tagged


def count_tags(text: str) -> int:
    return text.count(_IN_TEXT)


def first_tag(text: str) -> int:
    """Return where the first image in a message's text is, or -1."""
    return text.find(_IN_TEXT)


def without_tags(text: str) -> str:
    return _ANY_TAG.sub("", text)


def as_blocks(text: str) -> list[dict[str, Any]]:
    """Return a message's text as transformers' list of parts.

    A template writes the same marker for every image. So a text part follows each image, with a tag
    that says which it is.
    """
    blocks: list[dict[str, Any]] = []
    for index, piece in enumerate(TAG_IN_TEXT.split(text)):
        is_key = index % 2 == 1
        if is_key:
            blocks += [{"type": "image"}, {"type": "text", "text": _AS_PART + piece}]
        elif piece:
            blocks.append({"type": "text", "text": piece})
    return blocks
