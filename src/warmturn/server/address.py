"""Opens the listening socket."""

import errno
import os
import socket
from ipaddress import ip_address

from warmturn.errors import ConfigError


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens at the address, or raise ConfigError."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {_explain(error)}") from error
    # Accepted connections inherit TCP_NODELAY. asyncio sets it only on sockets that it opens.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _explain(error: OSError | UnicodeError) -> str:
    number = error.errno if isinstance(error, OSError) else None
    if number == errno.EADDRINUSE:
        return "it is already in use. Stop the program that has it, or give another --port"
    if number == errno.EACCES:
        return "permission denied. Give a --port of 1024 or above"
    reason = os.strerror(number) if number and number > 0 else error
    return f"{reason}. Give --host an address of this machine, such as 127.0.0.1, with no port"


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
