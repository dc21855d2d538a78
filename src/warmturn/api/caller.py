"""Who sends a request, and what they say about it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Caller:
    tenant: str = ""  # from the API key. Tenants share nothing
    session: str = ""  # the client's id for this history. It steers eviction, never a hit
    subagent: bool = False
    store: bool = True  # without it, the request may hit but leaves nothing behind
