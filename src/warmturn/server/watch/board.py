"""What the page shows: each tenant's latest sessions and misses, in bounded memory."""

import heapq
import json
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from warmturn.api.report import Report
from warmturn.core.spec import StateClass
from warmturn.engine.status import Status
from warmturn.server.watch.line import where

SESSIONS, TURNS, MISSES = 40, 60, 500  # the latest that are kept, for each tenant
_COSTLIEST = 5
_LONGEST_NAME = 200
_UNAVOIDABLE = ("new", "last_token")

Json = dict[str, Any]


@dataclass
class _Session:
    id: int
    name: str
    subagent: bool
    count: int = 0
    turns: deque[Json] = field(default_factory=lambda: deque(maxlen=TURNS))


@dataclass
class _Tenant:
    requests: int = 0
    opened: int = 0  # numbers its sessions: a lineage would tell how many other tenants have
    restored: Counter[str] = field(default_factory=Counter)
    computed: Counter[str] = field(default_factory=Counter)
    sessions: OrderedDict[tuple[str, int], _Session] = field(default_factory=OrderedDict)
    misses: deque[Json] = field(default_factory=lambda: deque(maxlen=MISSES))

    def session(self, report: Report) -> _Session:
        name, subagent = report.caller.session[:_LONGEST_NAME], report.caller.subagent
        # Sub-agents may share their parent's id, and each has a history of its own.
        key = (name, report.history_id if subagent or not name else 0)
        if key not in self.sessions:
            self.opened += 1
            self.sessions[key] = _Session(self.opened, name, subagent)
            if len(self.sessions) > SESSIONS:
                self.sessions.popitem(last=False)
        self.sessions.move_to_end(key)
        return self.sessions[key]


class Board:
    def __init__(self) -> None:
        self._lock = Lock()
        self._tenants: defaultdict[str, _Tenant] = defaultdict(_Tenant)

    def observe(self, report: Report) -> None:
        cache = report.cache
        with self._lock:
            tenant = self._tenants[report.caller.tenant]
            tenant.restored.update(cache.restored)
            tenant.computed.update(cache.computed)
            if report.repeat:
                return
            tenant.requests += 1
            if not (report.history_id and report.caller.cacheable):
                return
            session = tenant.session(report)
            session.count += 1
            turn = _turn(report, session.count)
            session.turns.append(turn)
            lost = {c: n for c, n in cache.computed.items() if n and c not in _UNAVOIDABLE}
            if lost:
                miss = {"id": session.id, "name": session.name, "turn": turn, "causes": lost}
                tenant.misses.append(miss | {"lost": sum(lost.values())})

    def view(self, name: str) -> Json:
        with self._lock:
            tenant = self._tenants[name]
            sessions = reversed(tenant.sessions.values())
            return {
                "requests": tenant.requests,
                "restored": dict(+tenant.restored),
                "computed": dict(+tenant.computed),
                "sessions": [vars(one) | {"turns": list(one.turns)} for one in sessions],
                "misses": heapq.nlargest(_COSTLIEST, tenant.misses, key=lambda miss: miss["lost"]),
            }


def render(view: Json, status: Status | None) -> str:
    """Of a status, only the budgets and `held` may be shown: the rest is every tenant's."""
    tiers = [
        {
            "name": tier,
            "capacity": capacity,
            "held": {kind: status.held.get((tier, kind), 0) for kind in StateClass},
        }
        for tier, capacity in (status.capacity.items() if status else ())
        if status
    ]
    return json.dumps(view | {"tiers": tiers}, separators=(",", ":"))


def _turn(report: Report, number: int) -> Json:
    cache = report.cache
    return {
        "number": number,
        "started": report.started,
        "outcome": report.outcome,
        "prompt": report.prompt_tokens,
        "matched": cache.matched_tokens,
        "reply": report.completion_tokens,
        "restored": {tier: count for tier, count in cache.restored.items() if count},
        "computed": {cause: count for cause, count in cache.computed.items() if count},
        "changed": cache.changed and where(cache.changed),
        "first_token": report.first_token_seconds,
    }
