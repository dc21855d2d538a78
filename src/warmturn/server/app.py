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
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmturn.api.service import Service
from warmturn.errors import WarmturnError
from warmturn.server import watch
from warmturn.server.access import Access
from warmturn.server.connections import Capacity
from warmturn.server.dialects import anthropic, openai
from warmturn.server.dialects.base import Exchange, Json, Refusal, Site, to_json
from warmturn.server.dialects.chat_completions import ChatCompletion
from warmturn.server.dialects.completions import Completion
from warmturn.server.dialects.responses import Responses
from warmturn.server.document import describe
from warmturn.server.exchange import Exchanges
from warmturn.server.hints import Hints
from warmturn.server.pace import Pace, Refusals
from warmturn.server.sites import Sites

_MESSAGES = "/v1/messages"
_COUNT_TOKENS = "/v1/messages/count_tokens"
_ANSWER_SECONDS = 0.0025  # about the most CPU time that a small request takes, connection and all
_LONGEST_DELAY = 0.05  # so that a flood cannot make anyone else wait long
_DIALECTS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    _MESSAGES: anthropic.Messages,
}


def create_app(service: Service, name: str, access: Access | None = None) -> FastAPI:
    access = access or Access()
    site = Site(service, name)
    exchanges = Exchanges(site, access.shared, Capacity.of_this_process().requests)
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
            return await exchanges.respond(request, tenant, dialect)

        return generate

    for path, dialect in _DIALECTS.items():
        app.post(path, name=dialect.__name__)(speak(dialect))

    @app.post(_COUNT_TOKENS)
    async def count_tokens(request: Request, tenant: Annotated[str, keyed]) -> dict[str, int]:
        return {"input_tokens": await exchanges.count_tokens(request, tenant)}

    @app.get("/v1/models", dependencies=[keyed])
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}", dependencies=[keyed])
    async def model(model: str) -> Json:
        return card  # every name means the one model

    @app.get("/health")
    async def health() -> Response:
        if service.failure:
            # This route needs no key, and the cause may quote a tenant's request.
            raise HTTPException(503, "the engine has failed: the server's log has the cause")
        if not service.healthy:
            raise HTTPException(503, "the server is shutting down")
        return JSONResponse({"status": "ok"})

    @app.get("/openapi.json", include_in_schema=False)
    def document() -> Response:
        return Response(written_document(), media_type="application/json")

    @cache
    def written_document() -> str:
        bodies: dict[str, list[type[BaseModel]]] = {_COUNT_TOKENS: [anthropic.Prompt]}
        for path, dialect in _DIALECTS.items():
            bodies[path] = [*dialect.fields, Hints]
        return to_json(describe(app, bodies))

    async def refuse(request: Request, error: Exception) -> Response:
        return _error_response(request, Refusal.of(error, service.healthy))

    # Only the last kind is also logged with its traceback.
    for kind in (WarmturnError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def face_browsers(app: ASGIApp, sites: Sites, refuse_others: bool) -> ASGIApp:
    """Let the allowed origins read the replies of `app`, and perhaps refuse all other sites."""
    if sites.origins:
        app = CORSMiddleware(
            app,
            allow_origins=sites.origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            sites.check(request.headers)
        except HTTPException as error:
            await _error_response(request, Refusal.of(error, healthy=True))(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guarded if refuse_others else app


def slow_floods(app: ASGIApp, refusals: Refusals) -> ASGIApp:
    """Make a client that polls or retries in a tight loop wait a little for each answer."""
    pace = Pace()

    async def slowed(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_later(message: Message) -> None:
            starts = message["type"] == "http.response.start"
            if starts and message["status"] >= 400 and scope["method"] == "POST":
                declared = Request(scope).headers.get("content-length", "0")
                await asyncio.sleep(refusals.delay(int(declared)))
            elif starts and scope["method"] != "POST":
                delay = pace.delay()
                if delay < _LONGEST_DELAY:
                    pace.charge(_ANSWER_SECONDS)
                if delay:
                    await asyncio.sleep(delay)
            await send(message)

        await app(scope, receive, send_later)

    return slowed


def _error_response(request: Request, refusal: Refusal) -> Response:
    theirs = _MESSAGES in request.scope["path"] or "anthropic-version" in request.headers
    body = anthropic.error_body(refusal) if theirs else openai.error_body(refusal)
    retry = {"Retry-After": "1"} if refusal.status in (429, 503) else {}
    return JSONResponse(body, refusal.status, {**refusal.headers, **retry})
