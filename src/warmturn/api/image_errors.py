"""The error for one image of a request, and the search for that image's place in the request."""

from collections.abc import Mapping
from typing import Any

from warmturn.errors import RequestError

_HISTORY_FIELDS = ("system", "messages", "input")
_MAX_QUOTED_NAME = 64  # characters of a field's name


class ImageError(RequestError):
    """An image cannot be shown. `content` is the value in the request that gave it."""

    def __init__(self, message: str, content: Any) -> None:
        super().__init__(message)
        self.content = content

    def with_field(self, request: Mapping[str, Any]) -> RequestError:
        """Return this error with the path of the request's field that holds the image.

        A conversation no longer has the shape of the request, so the field is found by its value.
        """
        history = {name: request.get(name) for name in _HISTORY_FIELDS}
        path = _path_to(self.content, history) if self.content else None
        if path is None:
            return RequestError(str(self))
        param = ".".join(ascii(name).strip("'")[:_MAX_QUOTED_NAME] for name in path)
        return RequestError(f"{param}: {self}", param)


def _path_to(content: Any, value: Any) -> list[Any] | None:
    """Return the keys and indices that lead from `value` to the first field that has `content`."""
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, list | tuple):
        children = list(enumerate(value))
    else:
        is_equal_text = isinstance(value, str) and value == content
        return [] if is_equal_text or value is content else None
    for name, child in children:
        # A message's text may quote an image's URL.
        is_text = name in ("text", "content") and isinstance(child, str)
        if not is_text and (path := _path_to(content, child)) is not None:
            return [name, *path]
    return None
