"""The fields that constrain the continuation of a raw prompt."""

from typing import Any

from warmturn.api.guides import Guides
from warmturn.api.messages import ResponseFormat
from warmturn.chat.conversation import Guide
from warmturn.errors import RequestError


class RawGuides(Guides):
    """The guides, and OpenAI's `response_format`. A request may have one of them at most."""

    response_format: ResponseFormat = ResponseFormat()

    def form(self) -> dict[str, Any] | Guide | None:
        guide = super().form()
        schema = self.response_format.flattened().response_schema("response_format")
        if schema is None:
            return guide
        if guide is not None:
            message = "response_format and a guide both constrain the reply: give one"
            raise RequestError(message, "response_format")
        return schema
