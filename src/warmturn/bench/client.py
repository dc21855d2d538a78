"""Sends one streamed request to an OpenAI-compatible server, and times its reply."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from warmturn.errors import ConfigError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_MAX_PORT = 65535
_CONNECT_SECONDS = 10
# These statuses mean a wrong key or URL, so every other request would get them too.
_FATAL_STATUSES = (401, 403, 404, 405)
_MAX_MESSAGE_CHARS = 200


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Timings(Struct):
    cache_n: int | None = None  # llama.cpp's count of cached tokens


class _Choice(Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_token(self) -> bool:
        delta = self.delta or {}
        return bool(self.text) or any(value for name, value in delta.items() if name != "role")


class _Event(Struct):
    """One chunk of the stream, with only the fields that are measured."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None


@dataclass
class Sample:
    """The measurements of one request. Times are in seconds.

    Counts of tokens are those that the server reported, and None where it reported none.
    """

    error: str | None = None
    fatal: bool = False  # any other request would fail in the same way
    first_token: float | None = None  # the time to the first token
    gaps: list[float] = field(default_factory=list)  # the times between later tokens
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    reply_tokens: int | None = None
    delay: float = 0  # how long after its time in the trace the request was sent
    ended: float = 0  # since the start of the run


@dataclass(frozen=True)
class Target:
    """The server to measure. `extra` holds more fields for the body of each request."""

    url: str
    api_key: str | None = None
    model: str | None = None
    timeout: float = 600
    extra: dict[str, Any] = field(default_factory=dict)

    def connect(self) -> httpx.AsyncClient:
        """Return a client for the API's base URL. A URL without a path is given `/v1`."""
        try:
            url = httpx.URL(self.url if "://" in self.url else f"http://{self.url}")
        except httpx.InvalidURL as error:
            raise ConfigError(f"{self.url!r} is not a URL: {error}") from error
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > _MAX_PORT:
            raise ConfigError(f"{self.url!r} is not a URL such as http://127.0.0.1:8000/v1")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise ConfigError("the API key must be printable ASCII")
        path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        return httpx.AsyncClient(
            base_url=url.copy_with(path=path or "/v1"),
            headers={"Authorization": f"Bearer {self.api_key.strip()}"} if self.api_key else {},
            timeout=httpx.Timeout(self.timeout, connect=_CONNECT_SECONDS),
            # Never reuse a connection. Servers close idle ones, which would count as failures.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=url.host not in _LOOPBACK,  # never reach this machine through a proxy
        )


async def first_model(http: httpx.AsyncClient) -> str:
    """Return the id of the first model that the server lists."""
    try:
        response = await http.get("models")
    except httpx.HTTPError as error:
        raise ConfigError(f"cannot reach {http.base_url}: {_failure(error)}") from error
    if response.status_code in (401, 403):
        raise ConfigError(f"the server wants a valid --api-key: {_refusal(response)}")
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{response.url} lists no model: check it, or give --model") from error


def encode(body: dict[str, Any]) -> bytes:
    """Return a request's body as JSON, asking for a stream that reports usage."""
    return msgspec.json.encode(body | {"stream": True, "stream_options": {"include_usage": True}})


async def send(http: httpx.AsyncClient, route: str, content: bytes, timeout: float) -> Sample:
    """Send one request and return its measurements. A failure is returned in `Sample.error`."""
    headers = {"Content-Type": "application/json"}
    sample = Sample()
    started = time.perf_counter()
    try:
        async with (
            asyncio.timeout(timeout),
            http.stream("POST", route, content=content, headers=headers) as response,
        ):
            if response.is_success:
                await _read_stream(response, sample, started)
                return sample
            await response.aread()
            return Sample(_refusal(response), fatal=response.status_code in _FATAL_STATUSES)
    except TimeoutError:
        return Sample(f"no whole reply within {timeout:g} s")
    except (httpx.HTTPError, msgspec.DecodeError) as error:
        return Sample(_failure(error), fatal=isinstance(error, httpx.ConnectError))


async def _read_stream(response: httpx.Response, sample: Sample, started: float) -> None:
    """Read server-sent events to the end, and record their times and counts in `sample`."""
    finished = False
    partial_line = b""
    last_token_time = started
    # `aiter_lines` would also split at Unicode's line separators, which a reply may contain.
    async for received in response.aiter_bytes():
        now = time.perf_counter()
        *lines, partial_line = (partial_line + received).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            data = line.removeprefix(b"data:").strip()
            if data == b"[DONE]":
                continue
            event = msgspec.json.decode(data.decode(errors="replace"), type=_Event)
            if event.error:
                sample.error = _printable(f"in the stream: {_message(event.error)}")
                return
            _record_counts(event, sample)
            for choice in event.choices or ():
                if choice.finish_reason:
                    finished = True
                if sample.first_token is None and (choice.has_token or finished):
                    sample.first_token = now - started
                    last_token_time = now
                elif choice.has_token:
                    sample.gaps.append(now - last_token_time)
                    last_token_time = now
    if not finished:
        sample.error = "the reply was not a stream that ends with a finish_reason"


def _record_counts(event: _Event, sample: Sample) -> None:
    if event.timings and sample.cached_tokens is None:
        sample.cached_tokens = event.timings.cache_n
    if usage := event.usage:
        sample.prompt_tokens = usage.prompt_tokens
        sample.reply_tokens = usage.completion_tokens
        details = usage.prompt_tokens_details
        if details and details.cached_tokens is not None:
            sample.cached_tokens = details.cached_tokens


def _refusal(response: httpx.Response) -> str:
    """Return the status and the message of an error response."""
    try:
        message = _message(response.json()["error"])
    except (ValueError, LookupError, TypeError):
        message = response.text
    return _printable(f"HTTP {response.status_code}: {message}")


def _message(error: Any) -> str:
    """Return the text of an `error` field, which servers send as an object or as a string."""
    return str(error.get("message", error) if isinstance(error, dict) else error)


def _failure(error: Exception) -> str:
    return _printable(f"{type(error).__name__}: {error}")


def _printable(text: str) -> str:
    """Shorten text from a server, and blank its control characters so that it is safe to print."""
    return "".join(char if char.isprintable() else " " for char in text[:_MAX_MESSAGE_CHARS])
