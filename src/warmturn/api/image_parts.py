"""Finds the image in a content part, in each of the forms in which clients send one."""

from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

from warmturn.chat.conversation import ImageSource

_MEDIA_TYPES = ("image/png", "image/jpeg", "image/jpg", "image/webp", "image/gif")
_MAX_HEADER_LENGTH = 32  # characters of a data URL that are enough to tell those
_MAX_DATA_URL_START = 256  # characters that are enough to see the start of its file
# The fields that hold an image, or an object with one of these fields. OpenAI's APIs use the first
# two, Anthropic's the next two, and transformers, LangChain and vLLM the rest.
_FIELDS = ("image_url", "url", "source", "data", "image", "base64", "image_pil")
# With the fields of files, and of a generated image.
_ALL_FIELDS = (*_FIELDS, "file_data", "file_url", "result")
# A data URL, and the base64 of the signatures of PNG, JPEG, WebP and GIF.
_IMAGE_STARTS = ("data:image/", "iVBOR", "/9j/", "UklGR", "R0lGO")


def find_image(part: Mapping[str, Any]) -> ImageSource:
    """Return the image that a part of an image type holds, or why it cannot be shown.

    This does not raise, because a model that cannot see gets a placeholder whatever the part has.
    """
    outer = _first_field(part)
    holder = outer if isinstance(outer, Mapping) else part
    content = _first_field(holder)
    if isinstance(content, str | bytes | Image):
        return ImageSource(content, _refusal(part))
    if file_id := holder.get("file_id"):
        return ImageSource(str(file_id), "no files are stored, so send the image, not a file_id")
    return ImageSource("", "the part has no URL and no base64 data")


def image_in_file(data: Any, media_type: Any = None) -> ImageSource | None:
    """Return a file's base64 or `data:` URL as an image, if its media type says that it is one."""
    if not isinstance(data, str):
        return None
    if data.startswith("data:"):
        media_type = data[:_MAX_HEADER_LENGTH].removeprefix("data:")
    is_image = isinstance(media_type, str) and media_type.lower().startswith(_MEDIA_TYPES)
    return ImageSource(data) if is_image else None


def image_characters(data: Any) -> int:
    """Return the length of all the images in a request's JSON, which has not been validated."""
    characters = 0
    waiting = [data]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            waiting += value.values()
            characters += sum(
                len(field)
                for name, field in value.items()
                if name in _ALL_FIELDS and _looks_like_image(field)
            )
    return characters


def _looks_like_image(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    # A data URL's media type may be a vague one, such as application/octet-stream.
    after_header = value[:_MAX_DATA_URL_START].partition("base64,")[2]
    return value.startswith(_IMAGE_STARTS) or after_header.startswith(_IMAGE_STARTS)


def _first_field(fields: Mapping[str, Any]) -> Any:
    return next((fields[name] for name in _FIELDS if fields.get(name) is not None), None)


def _refusal(part: Mapping[str, Any]) -> str:
    transformations = part.get("transformations")
    if isinstance(transformations, Mapping) and transformations.get("oversized_image") == "error":
        return (
            'oversized_image: "error" is not supported, since the model\'s processor resizes every '
            "image: leave it out"
        )
    return ""
