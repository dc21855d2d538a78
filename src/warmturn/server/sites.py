"""Keeps web pages from using a server that only this machine should reach.

A browser lets any page send a POST to loopback, and names the page in `Origin`. A page can also
point its own DNS name at 127.0.0.1 and then read the replies, and that name is in `Host`.
"""

import re
from collections.abc import Iterable, Mapping
from ipaddress import ip_address

from starlette.exceptions import HTTPException

from warmturn.errors import ConfigError

ANY = "*"

_HOST = r"(?P<name>[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?"
_HOST_HEADER = re.compile(_HOST, re.ASCII)
_ORIGIN_HEADER = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://" + _HOST, re.ASCII)
_DEFAULT_PORTS = {"http": "80", "https": "443"}


class Sites:
    """The origins and host names that the operator allows, besides the server's own.

    Starlette's CORS middleware serves every origin and only withholds headers. Its host middleware
    knows no address ranges, and its refusal cannot name our flag. So both checks are made here.
    """

    def __init__(
        self, origins: Iterable[str] = (), hosts: Iterable[str] = (), listens_at: str = "localhost"
    ) -> None:
        self.origins = frozenset(_read_origin(origin) for origin in origins)
        self._hosts = {listens_at.lower(), *(_read_host(host) for host in hosts)}

    def check(self, headers: Mapping[str, str]) -> None:
        """Raise a 403 if another site may have sent the request. Browsers always send `Host`."""
        host = headers.get("host", "").lower()
        if host and not self._allows_host(host):
            raise HTTPException(
                403,
                f"this server has no API key, so it does not answer to the name {host[:100]!a}. "
                "Use localhost, or start it with --allow-host or --api-key",
            )
        origin = headers.get("origin")
        if origin is not None and not self._allows_origin(origin.lower(), host):
            raise HTTPException(
                403,
                f"this server has no API key, so it does not serve pages from {origin[:100]!a}. "
                "Start it with --allow-origin to let that site use it",
            )

    def _allows_host(self, host: str) -> bool:
        if ANY in self._hosts:
            return True
        found = _HOST_HEADER.fullmatch(host)
        if not found:
            return False
        name = found["name"].removesuffix(".")
        return name in self._hosts or name.endswith(".localhost") or _is_this_machine(name)

    def _allows_origin(self, origin: str, host: str) -> bool:
        if ANY in self.origins or origin in self.origins:
            return True
        page = _ORIGIN_HEADER.fullmatch(origin)
        server = _HOST_HEADER.fullmatch(host)
        if not (page and server) or page["scheme"] not in _DEFAULT_PORTS:
            return False
        # A page on another port is another program's, even on this machine.
        if page["port"] != server["port"]:
            return False
        if page["name"] == server["name"]:
            return True
        return _is_this_machine(page["name"]) and _is_this_machine(server["name"])


def _is_this_machine(name: str) -> bool:
    try:
        address = ip_address(name.strip("[]"))
    except ValueError:
        return name == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _read_origin(given: str) -> str:
    """The origin as a browser would write it."""
    origin = given.strip().lower().removesuffix("/")
    if origin in (ANY, "null"):
        return origin
    found = _ORIGIN_HEADER.fullmatch(origin)
    if not found:
        raise ConfigError(
            f"--allow-origin {given!r} is not an origin: write one such as "
            "https://chat.example or http://localhost:3000, or * for all"
        )
    if found["port"] == _DEFAULT_PORTS.get(found["scheme"]):
        return f"{found['scheme']}://{found['name']}"
    return origin


def _read_host(given: str) -> str:
    host = given.strip().lower()
    if host == ANY:
        return host
    found = _HOST_HEADER.fullmatch(host)
    if not found or found["port"]:
        raise ConfigError(
            f"--allow-host {given!r} is not a host name: write one such as llm.example or "
            "[fd00::1], with no scheme or port, or * for all"
        )
    return found["name"].removesuffix(".")
