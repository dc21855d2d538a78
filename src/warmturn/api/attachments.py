"""Gets the text out of a file that a request holds, as base64 or as a `data:` URL."""

import base64
from typing import Any
from urllib.parse import unquote_to_bytes

# Files of these types are not decoded at all, since they may be megabytes long.
_BINARY_TYPES = ("application/pdf", "image/", "audio/", "video/")
_MAX_HEADER_LENGTH = 256  # of a data URL, up to its comma
_PDF_SIGNATURE = "%PDF-"


def attached_text(data: Any, media_type: Any = None) -> str | None:
    """Return a file's content if it is UTF-8 text, and otherwise None.

    Clients label source files in many ways, or not at all, so the label can only rule text out.
    """
    if not isinstance(data, str):
        return None
    is_base64 = True
    start = 0
    if data.startswith("data:"):
        start = data.find(",", 0, _MAX_HEADER_LENGTH) + 1
        if not start:
            return None
        media_type = data[len("data:") : start - 1].lower()
        is_base64 = media_type.endswith(";base64")
    if isinstance(media_type, str) and media_type.startswith(_BINARY_TYPES):
        return None
    try:
        content = base64.b64decode(data[start:]) if is_base64 else unquote_to_bytes(data[start:])
        text = content.decode("utf-8-sig")
    except ValueError:
        return None
    # Both a PDF and a binary file can happen to be valid UTF-8.
    if text.startswith(_PDF_SIGNATURE) or "\0" in text:
        return None
    return text
