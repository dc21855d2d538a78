"""Builds the FastAPI app and its routes."""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from warmturn.api.messages import History
from warmturn.api.service import Service
from warmturn.errors import WarmturnError
from warmturn.server.access import Access
from warmturn.server.connections import ConnectionLimits
from warmturn.server.dialects import anthropic, tokenizing
from warmturn.server.dialects.base import ErrorInfo, Json, ServedModel, Translator, to_json
from warmturn.server.dialects.chat_completions import ChatCompletion
from warmturn.server.dialects.completions import Completion
from warmturn.server.dialects.errors import error_response
from warmturn.server.dialects.responses import Responses
from warmturn.server.handler import RequestHandler
from warmturn.server.hints import Hints
from warmturn.server.model_cards import ModelCards
from warmturn.server.monitoring import start_monitoring
from warmturn.server.openapi import openapi_document, require_one_of

# Each entry gets a POST route, and a place in /openapi.json.
_DIALECTS: dict[str, type[Translator]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    anthropic.PATH: anthropic.Messages,
}


def create_app(service: Service, name: str, access: Access | None = None) -> FastAPI:
    """Return the app that serves `service` under the model name `name`.

    FastAPI puts the routes' function names into /openapi.json, as operation ids.
    """
    access = access or Access()
    max_requests = ConnectionLimits.of_this_process().requests
    handler = RequestHandler(ServedModel(service, name), access.multi_tenant, max_requests)
    app = FastAPI(openapi_url=None)
    app.include_router(start_monitoring(service, access, name))
    cards = ModelCards(name, service.engine.context_length, service.images is not None)

    async def authenticate(request: Request) -> str:
        return access.tenant(request.headers)

    authenticated = Depends(authenticate)

    def route_for(dialect: type[Translator]) -> Callable[[Request, str], Awaitable[Response]]:
        async def generate(request: Request, tenant: Annotated[str, authenticated]) -> Response:
            return await handler.respond(request, tenant, dialect)

        return generate

    for path, dialect in _DIALECTS.items():
        app.post(path, name=dialect.__name__)(route_for(dialect))

    @app.post(anthropic.COUNT_TOKENS_PATH)
    async def count_tokens(
        request: Request, tenant: Annotated[str, authenticated]
    ) -> dict[str, int]:
        return {"input_tokens": await handler.count_tokens(request, tenant)}

    @app.post("/tokenize")
    async def tokenize(request: Request, tenant: Annotated[str, authenticated]) -> Response:
        return await handler.convert(request, tenant, tokenizing.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request, tenant: Annotated[str, authenticated]) -> Response:
        return await handler.convert(request, tenant, tokenizing.detokenize, takes_token_ids=True)

    @app.get("/tokenizer_info", dependencies=[authenticated])
    async def tokenizer_info() -> Json:
        return tokenizing.tokenizer_info(service)

    @app.get("/v1/models", dependencies=[authenticated])
    async def models(request: Request) -> Json:
        return cards.listing(request.headers)

    @app.get("/v1/models/{model:path}", dependencies=[authenticated])
    async def model(model: str, request: Request) -> Json:
        return cards.card(request.headers)  # there is one model, and it answers to any name

    @app.get("/health")
    async def health() -> Response:
        if service.failure:
            # The cause is left out: it may quote a tenant's request, and this route needs no key.
            raise HTTPException(503, "the engine has failed: the server's log has the cause")
        if not service.healthy:
            raise HTTPException(503, "the server is shutting down")
        return JSONResponse({"status": "ok"})

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> Response:
        return Response(openapi_text(), media_type="application/json")

    @cache
    def openapi_text() -> str:
        body_models: dict[str, list[type[BaseModel]]] = {
            anthropic.COUNT_TOKENS_PATH: [anthropic.Prompt],
            "/tokenize": [History, tokenizing.TokenizeFields],
            "/detokenize": [tokenizing.DetokenizeFields],
        }
        for path, dialect in _DIALECTS.items():
            body_models[path] = [*dialect.body_models, Hints]
        document = openapi_document(app, body_models)
        require_one_of(document, "/tokenize", ["prompt", "messages"])
        return to_json(document)

    async def handle_error(request: Request, error: Exception) -> Response:
        return error_response(request, ErrorInfo.from_exception(error, service.healthy))

    # The first two are expected. Any other exception is also logged, with its traceback.
    for error_class in (WarmturnError, HTTPException, Exception):
        app.add_exception_handler(error_class, handle_error)
    return app
