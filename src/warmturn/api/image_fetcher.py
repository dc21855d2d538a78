"""Fetches images by URL, and only from the hosts that the operator allows."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import aiohttp
from yarl import URL

from warmturn.api.image_errors import ImageError
from warmturn.errors import OverloadedError, RequestError
from warmturn.settings import Settings, format_size

FETCH_SECONDS = 30.0  # for all of one request's URLs together
MAX_REDIRECTS = 5
_CONNECTIONS = 8  # of one request
_MAX_URL_LENGTH = 8192
_POLL_SECONDS = 0.05  # how soon a fetch notices that its client has gone
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
# A compressed body is never unpacked, since it could be far larger than the bytes that are counted.
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "Accept-Encoding": "identity"}


class Wanted(NamedTuple):
    """The URLs of one request."""

    names: Mapping[str, str]  # what an error calls each URL's image
    room: int  # the bytes that the request's other images leave for these


class AllowedHosts:
    """The operator's list of hosts. An entry without a port allows every port."""

    def __init__(self, entries: Sequence[str]) -> None:
        urls = [URL(f"//{entry}") for entry in entries]
        self._hosts = {(url.raw_host, url.explicit_port) for url in urls}

    def parse(self, text: str, base: URL | None = None) -> URL:
        """Return the URL, or raise RequestError unless it may be fetched.

        The connection is made from this very object, so no other parser can find another host in
        the text. No error quotes more than the host, since the rest may hold a secret.
        """
        if len(text) > _MAX_URL_LENGTH:
            raise RequestError(f"its URL is longer than the limit of {_MAX_URL_LENGTH} characters")
        try:
            url = URL(text) if base is None else base.join(URL(text))
            host = url.raw_host
            port = url.port
        except ValueError:
            raise RequestError("its URL is malformed") from None
        if url.scheme not in ("http", "https") or not host:
            raise RequestError("its URL must begin with https://, http:// or data:")
        if self._hosts.isdisjoint([(host, None), (host, port)]):
            verb = "is at" if base is None else "redirects to"
            raise RequestError(
                f"its URL {verb} {url.host_port_subcomponent!a}, which the server's "
                "--allowed-media-domains does not list: send the image as base64"
            )
        return url


class ImageFetcher:
    """Owns a thread with an event loop, on which all requests' fetches wait side by side.

    The thread exists only if some host is allowed. Any thread may call this.
    """

    def __init__(self, settings: Settings) -> None:
        self.hosts = AllowedHosts(settings.allowed_media_domains)
        self._settings = settings
        self._closed = threading.Event()
        self._lock = threading.Lock()  # no fetch may start once the loop has been told to end
        self._loop: asyncio.AbstractEventLoop | None = None
        if settings.allowed_media_domains:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._run, name="warmturn-fetch", daemon=True).start()

    def fetch(
        self,
        wanted: Wanted,
        hung_up: threading.Event,
        take_bytes: Callable[[int], None] = lambda count: None,
    ) -> Future[dict[str, bytes]]:
        """Start to fetch URLs that `hosts` allows. The result has each one's file.

        `take_bytes` is told of each piece that arrives, and may raise WarmturnError.
        """
        download = _Download(wanted, self.hosts, self._settings, take_bytes)
        with self._lock:
            if self._closed.is_set() or self._loop is None:
                raise OverloadedError("the server is shutting down")
            return asyncio.run_coroutine_threadsafe(self._watch(download, hung_up), self._loop)

    def close(self) -> None:
        """End the fetches with an error, and then the thread."""
        with self._lock:
            if self._loop and not self._closed.is_set():
                self._loop.call_soon_threadsafe(self._loop.stop)
            self._closed.set()

    def _run(self) -> None:
        assert self._loop is not None
        self._loop.run_forever()
        if running := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(running))
        self._loop.close()

    async def _watch(self, download: "_Download", hung_up: threading.Event) -> dict[str, bytes]:
        """Run a download, and end it early if it is no longer wanted."""
        task = asyncio.create_task(download.run())
        while not (task.done() or hung_up.is_set() or self._closed.is_set()):
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        if task.done():
            return task.result()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        if hung_up.is_set():
            raise RequestError("the client closed the connection")
        raise OverloadedError("the server is shutting down")


class _Download:
    """Fetches one request's URLs, and owns the count of the bytes that have arrived."""

    def __init__(
        self,
        wanted: Wanted,
        hosts: AllowedHosts,
        settings: Settings,
        take_bytes: Callable[[int], None],
    ) -> None:
        self._names = wanted.names
        self._room = wanted.room
        self._hosts = hosts
        self._settings = settings
        self._take_bytes = take_bytes

    async def run(self) -> dict[str, bytes]:
        deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        # A session of its own keeps one request's connections and waits from another's.
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
            auto_decompress=False,
        )
        try:
            async with session, asyncio.TaskGroup() as group:
                tasks = {
                    url: group.create_task(self._fetch(session, url, deadline))
                    for url in self._names
                }
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return {url: task.result() for url, task in tasks.items()}

    async def _fetch(self, session: aiohttp.ClientSession, url: str, deadline: float) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                return await self._follow(session, self._hosts.parse(url))
        except RequestError as error:
            cause = str(error)
        except TimeoutError:
            cause = f"it did not arrive within the limit of {FETCH_SECONDS:g} seconds"
        except aiohttp.ClientConnectorError as error:
            cause = f"no connection to {error.host} could be made: {error.strerror}"
        except (aiohttp.ClientError, ValueError) as error:  # their messages may quote the URL
            cause = f"its host's answer was cut short or malformed ({type(error).__name__})"
        raise ImageError(f"{self._names[url]} cannot be fetched: {cause}", url)

    async def _follow(self, session: aiohttp.ClientSession, url: URL) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._read(response)
                location = response.headers.get("Location")
                if response.status not in _REDIRECT_STATUSES or not location:
                    raise RequestError(f"its host answered with the status {response.status}")
            url = self._hosts.parse(location, url)
        raise RequestError(f"its URL redirects more than the limit of {MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        check_file_size(response.content_length or 0, self._room, self._settings)
        body = bytearray()
        async for piece in response.content.iter_any():
            check_file_size(len(body) + len(piece), len(body) + self._room, self._settings)
            self._take_bytes(len(piece))
            self._room -= len(piece)
            body += piece
        return bytes(body)


def check_file_size(size: int, room: int, settings: Settings) -> None:
    """Raise RequestError if a file is too large, alone or for the `room` that its request has."""
    if size > settings.max_image_bytes:
        limit = format_size(settings.max_image_bytes)
        raise RequestError(f"it is larger than the limit of {limit} (--max-image-bytes)")
    if size > room:
        limit = format_size(settings.max_total_image_bytes)
        raise RequestError(
            f"with it, the request's images are larger than the limit of {limit} "
            "(--max-total-image-bytes): leave out older ones"
        )
