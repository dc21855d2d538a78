"""What an operator sees: a log line for each request, /metrics and the page."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import choose_encoder

from warmturn.api.service import Service
from warmturn.server.access import Access
from warmturn.server.watch.board import Board, render
from warmturn.server.watch.line import log_request
from warmturn.server.watch.metrics import Metrics
from warmturn.server.watch.page import load_page
from warmturn.server.watch.statuses import Statuses

_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def router(service: Service, access: Access, name: str = "") -> APIRouter:
    """Start watching `service`, and return the routes that show what is seen."""
    routes = APIRouter(include_in_schema=False)
    metrics, board, statuses = Metrics(), Board(), Statuses(service.engine.status)
    service.observers += [log_request, metrics.observe, board.observe]
    html, policy = load_page()
    about: dict[str, Any] = {"model": name, "summary": service.engine.summary}

    @routes.get("/metrics")
    async def scrape(request: Request) -> Response:
        access.check_operator(request.headers)
        metrics.status = await statuses.latest(None)
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), headers=_PRIVATE | {"Content-Type": kind})

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        headers = _PRIVATE | {"Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"}
        return Response(html, media_type="text/html", headers=headers)

    @routes.get("/page.json")
    async def figures(request: Request) -> Response:
        tenant = access.tenant(request.headers)
        status = await statuses.latest(tenant)
        body = render(about | {"tenant": tenant} | board.view(tenant), status)
        return Response(body, media_type="application/json", headers=_PRIVATE)

    return routes
