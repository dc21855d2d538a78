"""OpenAI's Responses API. No responses are stored, so each request brings its whole history.

- `request` validates the body, and makes a `Conversation` of it.
- `tools` presents custom and namespaced tools to the model as plain functions.
- `translator` starts the generation, and formats the reply as output items.
"""

from warmturn.server.dialects.responses.translator import FailedStream, Responses

__all__ = ["FailedStream", "Responses"]
