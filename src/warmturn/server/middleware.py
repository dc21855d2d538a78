"""ASGI wrappers around the app: one that deals with browsers, and one that slows floods."""

import asyncio

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmturn.server.dialects.base import ErrorInfo
from warmturn.server.dialects.errors import error_response
from warmturn.server.sites import AllowedSites
from warmturn.server.throttle import CpuThrottle, RefusalThrottle

# About the most CPU time that a small request such as /health takes, with its connection.
_SMALL_REQUEST_SECONDS = 0.0025
# Small requests stop adding to the delay at this point, so a flood cannot make others wait long.
_MAX_SMALL_REQUEST_DELAY = 0.05


def with_browser_rules(app: ASGIApp, allowed: AllowedSites, refuse_others: bool) -> ASGIApp:
    """Return `app` with CORS for the allowed origins.

    With `refuse_others`, a request that any other web site may have sent gets a 403.
    """
    if allowed.origins:
        app = CORSMiddleware(
            app,
            allow_origins=allowed.origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    if not refuse_others:
        return app

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            allowed.check(request.headers)
        except HTTPException as error:
            response = error_response(request, ErrorInfo.from_exception(error, healthy=True))
            await response(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guarded


def with_flood_delays(app: ASGIApp, refusal_throttle: RefusalThrottle) -> ASGIApp:
    """Return `app` with delays for clients that poll or retry in a tight loop.

    A POST's response is delayed only if it is an error. Any other method's may always be delayed.
    """
    polling_throttle = CpuThrottle()

    async def wait_before_response(scope: Scope, status: int) -> None:
        if scope["method"] != "POST":
            delay = polling_throttle.delay()
            if delay < _MAX_SMALL_REQUEST_DELAY:
                polling_throttle.charge(_SMALL_REQUEST_SECONDS)
            if delay:
                await asyncio.sleep(delay)
        elif status >= 400:
            body_size = int(Request(scope).headers.get("content-length", "0"))
            await asyncio.sleep(refusal_throttle.delay(body_size))

    async def delayed(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_after_delay(message: Message) -> None:
            if message["type"] == "http.response.start":
                await wait_before_response(scope, message["status"])
            await send(message)

        await app(scope, receive, send_after_delay)

    return delayed
