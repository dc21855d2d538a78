"""Writes an HTTP error response, in the format of the API that the client is using."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from warmturn.server.dialects import anthropic, openai
from warmturn.server.dialects.base import ErrorInfo


def error_response(request: Request, error: ErrorInfo) -> Response:
    """Return the error in Anthropic's format to an Anthropic client, and otherwise in OpenAI's."""
    if anthropic.PATH in request.scope["path"] or "anthropic-version" in request.headers:
        body = anthropic.error_body(error)
    else:
        body = openai.error_body(error)
    headers = dict(error.headers)
    if error.status in (429, 503):
        headers["Retry-After"] = "1"
    return JSONResponse(body, error.status, headers)
