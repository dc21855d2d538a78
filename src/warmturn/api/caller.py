"""Who sends a request, and what they say about it."""

from dataclasses import dataclass, field
from threading import Event

from warmturn.errors import RequestError


@dataclass(frozen=True)
class Caller:
    tenant: str = ""  # from the API key. Tenants share nothing
    session: str = ""  # the client's id for this history. It steers eviction, never a hit
    subagent: bool = False
    cacheable: bool = True  # without it, the request may hit but leaves nothing behind
    # Set by whoever holds the connection, once nobody is left to read a reply.
    hung_up: Event = field(default_factory=Event, compare=False, repr=False)

    def check_present(self) -> None:
        """Call between pieces of slow work, so that the work ends when its client has gone."""
        if self.hung_up.is_set():
            raise RequestError("the client closed the connection")
