"""Who sent a request, and what the client said about caching it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from threading import Event

from warmturn.errors import RequestError


@dataclass(frozen=True)
class Caller:
    # The API key's tenant. Tenants share no cached state. A server without keys has one, named "".
    tenant: str = ""
    # The client's id for this conversation. It guides eviction, and never decides a cache hit.
    session: str = ""
    subagent: bool = False
    # If False, the request may still hit the cache, but nothing that it computes is kept.
    cacheable: bool = True
    # The request's `cache_salt`, for the work on it that comes before its options, or has none.
    salt: str = ""
    # Set by the code that holds the connection, once the client has gone.
    hung_up: Event = field(default_factory=Event, compare=False, repr=False)
    # The files of the request's image URLs. If one is missing, `FetchNeeded` is raised, so that a
    # server can wait for it without a thread. With None, the calling thread fetches and waits.
    fetched: Mapping[str, bytes] | None = field(default=None, compare=False, repr=False)

    def raise_if_hung_up(self) -> None:
        """Raise RequestError if the client has hung up. Call this between pieces of slow work."""
        if self.hung_up.is_set():
            raise RequestError("the client closed the connection")


DEFAULT_CALLER = Caller()
