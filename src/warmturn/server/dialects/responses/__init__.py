"""OpenAI Responses, without stored responses: every request brings its whole history."""

from warmturn.server.dialects.responses.reply import Responses

__all__ = ["Responses"]
