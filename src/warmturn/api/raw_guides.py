"""The fields that constrain the continuation of a raw prompt."""

from typing import Any

from warmturn.api.guides import Guides
from warmturn.api.messages import Format
from warmturn.chat.conversation import Guide
from warmturn.errors import RequestError


class _RawResponseFormat(Format):
    json_schema: Format | None = None


class RawGuides(Guides):
    """The guides, and OpenAI's `response_format`. A request may have one of them at most."""

    response_format: _RawResponseFormat = _RawResponseFormat()

    def form(self) -> dict[str, Any] | Guide | None:
        guide = super().form()
        given = self.response_format
        wanted = Format(type=given.type, schema=(given.json_schema or given).definition)
        schema = wanted.response_schema("response_format")
        if schema is None:
            return guide
        if guide is not None:
            message = "response_format and a guide both constrain the reply: give one"
            raise RequestError(message, "response_format")
        return schema
