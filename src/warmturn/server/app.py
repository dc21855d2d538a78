"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from warmturn.api.options import validate
from warmturn.api.service import Service
from warmturn.errors import WarmturnError
from warmturn.server import anthropic, openai, watch
from warmturn.server.access import Access
from warmturn.server.chat_completions import ChatCompletion
from warmturn.server.completions import Completion
from warmturn.server.dialect import Exchange, Json, Refusal, Site
from warmturn.server.document import describe
from warmturn.server.exchange import read_json, respond
from warmturn.server.hints import Hints
from warmturn.server.responses import Responses

_MESSAGES = "/v1/messages"
_COUNT_TOKENS = "/v1/messages/count_tokens"
_DIALECTS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    _MESSAGES: anthropic.Messages,
}


def create_app(service: Service, name: str, access: Access | None = None) -> FastAPI:
    access = access or Access()
    site = Site(service, name)
    app = FastAPI(openapi_url=None)
    app.include_router(watch.router(service, access, name))
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "warmturn",
        "max_model_len": service.engine.context_length,
    }

    async def identify(request: Request) -> str:
        return access.tenant(request.headers)

    keyed = Depends(identify)

    def speak(dialect: type[Exchange]) -> Callable[[Request, str], Awaitable[Response]]:
        async def generate(request: Request, tenant: Annotated[str, keyed]) -> Response:
            return await respond(request, site, tenant, dialect)

        return generate

    for path, dialect in _DIALECTS.items():
        app.post(path, name=dialect.__name__)(speak(dialect))

    @app.post(_COUNT_TOKENS, dependencies=[keyed])
    async def count_tokens(request: Request) -> dict[str, int]:
        def count(data: object) -> int:
            return service.count_tokens(validate(anthropic.Prompt, data).conversation(site))

        return {"input_tokens": await asyncio.to_thread(count, await read_json(request))}

    @app.get("/v1/models", dependencies=[keyed])
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}", dependencies=[keyed])
    async def model(model: str) -> Json:
        return card  # every name means the one model

    @app.get("/health")
    async def health() -> Response:
        if service.healthy:
            return JSONResponse({"status": "ok"})
        raise HTTPException(503, "the engine has stopped")

    @app.get("/openapi.json", include_in_schema=False)
    @cache
    def document() -> Json:
        bodies: dict[str, list[type[BaseModel]]] = {_COUNT_TOKENS: [anthropic.Prompt]}
        for path, dialect in _DIALECTS.items():
            bodies[path] = [*dialect.fields, Hints]
        return describe(app, bodies)

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = Refusal.of(error, service.healthy)
        theirs = _MESSAGES in request.scope["path"] or "anthropic-version" in request.headers
        body = anthropic.error_body(refusal) if theirs else openai.error_body(refusal)
        retry = {"Retry-After": "1"} if refusal.status in (429, 503) else {}
        return JSONResponse(body, refusal.status, {**refusal.headers, **retry})

    # Only the last kind is also logged with its traceback.
    for kind in (WarmturnError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app
