"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from warmturn.api.service import Service
from warmturn.errors import WarmturnError
from warmturn.server import watch
from warmturn.server.access import Access
from warmturn.server.chat_completions import ChatCompletion
from warmturn.server.completions import Completion
from warmturn.server.exchange import respond
from warmturn.server.openai import error_response


def create_app(service: Service, name: str, access: Access | None = None) -> FastAPI:
    access = access or Access()
    app = FastAPI(openapi_url=None)
    app.include_router(watch.router(service, access, name))
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "warmturn",
        "max_model_len": service.engine.context_length,
    }

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await respond(request, lambda body: ChatCompletion(service, name, body))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await respond(request, lambda body: Completion(service, name, body))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        return card  # every name means the one model

    @app.get("/health")
    async def health() -> Response:
        if service.healthy:
            return JSONResponse({"status": "ok"})
        raise HTTPException(503, "the engine has stopped")

    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error, service.healthy)

    # Only the last kind is also logged with its traceback.
    for kind in (WarmturnError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app
