"""Sends one streamed request, and times what comes back."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from warmturn.errors import ConfigError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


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
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None


@dataclass
class Sample:
    """Counts are the server's own, and None where it gave none."""

    error: str | None = None
    hopeless: bool = False  # no other request would fare better
    first_token: float | None = None
    gaps: list[float] = field(default_factory=list)
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    reply_tokens: int | None = None
    delay: float = 0  # how long after its time in the trace it was sent


@dataclass(frozen=True)
class Target:
    url: str
    api_key: str | None = None
    model: str | None = None
    timeout: float = 600
    extra: dict[str, Any] = field(default_factory=dict)

    def connect(self) -> httpx.AsyncClient:
        try:
            url = httpx.URL(self.url if "://" in self.url else f"http://{self.url}")
        except httpx.InvalidURL as error:
            raise ConfigError(f"{self.url!r} is not a URL: {error}") from error
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise ConfigError(f"{self.url!r} is not a URL such as http://127.0.0.1:8000/v1")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise ConfigError("the API key must be printable ASCII")
        path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        return httpx.AsyncClient(
            base_url=url.copy_with(path=path or "/v1"),
            headers={"Authorization": f"Bearer {self.api_key.strip()}"} if self.api_key else {},
            timeout=httpx.Timeout(self.timeout, connect=10),
            # A fresh connection each time: servers close idle ones, which would count as failures.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=url.host not in _LOOPBACK,
        )


async def first_model(http: httpx.AsyncClient) -> str:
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
    """The content of a streamed request."""
    return msgspec.json.encode(body | {"stream": True, "stream_options": {"include_usage": True}})


async def send(http: httpx.AsyncClient, route: str, content: bytes, timeout: float) -> Sample:
    headers, sample = {"Content-Type": "application/json"}, Sample()
    started = time.perf_counter()
    try:
        async with (
            asyncio.timeout(timeout),
            http.stream("POST", route, content=content, headers=headers) as response,
        ):
            if response.is_success:
                await _read(response, sample, started)
                return sample
            await response.aread()
            hopeless = response.status_code in (401, 403, 404, 405)
            return Sample(_refusal(response), hopeless)
    except TimeoutError:
        return Sample(f"no whole reply within {timeout:g} s")
    except (httpx.HTTPError, msgspec.DecodeError) as error:
        return Sample(_failure(error), isinstance(error, httpx.ConnectError))


async def _read(response: httpx.Response, sample: Sample, last: float) -> None:
    finished, rest = False, b""
    # Not `aiter_lines`, which also breaks at the separators of Unicode that a reply may hold.
    async for received in response.aiter_bytes():
        now = time.perf_counter()
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                continue
            event = msgspec.json.decode(data.decode(errors="replace"), type=_Event)
            if event.error:
                sample.error = _short(f"in the stream: {_message(event.error)}")
                return
            _count(event, sample)
            for choice in event.choices or ():
                finished |= bool(choice.finish_reason)
                if sample.first_token is None and (choice.has_token or finished):
                    sample.first_token, last = now - last, now
                elif choice.has_token:
                    sample.gaps.append(now - last)
                    last = now
    if not finished:
        sample.error = "the reply was not a stream that ends with a finish_reason"


def _count(event: _Event, sample: Sample) -> None:
    if event.timings and sample.cached_tokens is None:
        sample.cached_tokens = event.timings.cache_n
    if usage := event.usage:
        sample.prompt_tokens, sample.reply_tokens = usage.prompt_tokens, usage.completion_tokens
        if (details := usage.prompt_tokens_details) and details.cached_tokens is not None:
            sample.cached_tokens = details.cached_tokens


def _refusal(response: httpx.Response) -> str:
    try:
        message = _message(response.json()["error"])
    except (ValueError, LookupError, TypeError):
        message = response.text
    return _short(f"HTTP {response.status_code}: {message}")


def _message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)


def _failure(error: Exception) -> str:
    return _short(f"{type(error).__name__}: {error}")


def _short(text: str) -> str:
    """A server's words, fit for a terminal."""
    return "".join(char if char.isprintable() else " " for char in text[:200])
