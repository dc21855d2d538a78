"""Reads what a client says about a request: whose history it is, and whether to store it."""

import hashlib
from collections.abc import Mapping
from typing import Any

from warmturn.api.caller import Caller
from warmturn.api.options import Fields, validate
from warmturn.errors import RequestError

MAX_SESSION_LENGTH = 128
STORE_HEADER = "x-warmturn-store"

# The most specific first: a sub-agent also sends the id of the session that it belongs to.
_SESSION_HEADERS = (
    "x-claude-code-agent-id",
    "x-claude-code-session-id",
    "thread-id",
    "x-session-affinity",
    "x-session-id",
    "session-id",
)
_SUBAGENT_HEADERS = (
    "x-claude-code-agent-id",
    "x-claude-code-parent-agent-id",
    "x-codex-parent-thread-id",
    "x-openai-subagent",
    "x-parent-session-id",
)


class Hints(Fields):
    prompt_cache_key: str = ""
    cache_store: bool = True


def read_caller(tenant: str, headers: Mapping[str, str], data: Any) -> Caller:
    hints = validate(Hints, data)
    store = headers.get(STORE_HEADER, "true").lower()
    if store not in ("true", "false"):
        raise RequestError(f"the {STORE_HEADER} header must be true or false")
    session = next(filter(None, map(headers.get, _SESSION_HEADERS)), hints.prompt_cache_key)
    if len(session) > MAX_SESSION_LENGTH:
        digest = hashlib.sha256(session.encode()).hexdigest()[:16]
        session = session[: MAX_SESSION_LENGTH - len(digest)] + digest
    subagent = any(map(headers.get, _SUBAGENT_HEADERS))
    return Caller(tenant, session, subagent, hints.cache_store and store == "true")
