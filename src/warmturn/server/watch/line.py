"""One line of the log for each reply."""

import json
import logging
from collections.abc import Mapping

from warmturn.api.report import Report
from warmturn.api.results import Change

log = logging.getLogger("warmturn.requests")


def log_request(report: Report) -> None:
    if log.isEnabledFor(logging.INFO):
        log.info("%s", describe(report))


def describe(report: Report) -> str:
    caller, cache = report.caller, report.cache
    who = [f"history {report.history_id}" if report.history_id else "not started"]
    who += [f"tenant {_quote(caller.tenant)}"] * bool(caller.tenant)
    who += [f"session {_quote(caller.session)}"] * bool(caller.session)
    who += ["sub-agent"] * caller.subagent + ["not stored"] * (not caller.cacheable)
    prompt = (
        f"prompt {report.prompt_tokens}, matched {cache.matched_tokens}, "
        f"restored {_split(cache.restored)}, computed {_split(cache.computed)}"
    )
    if report.repeat:
        prompt = f"one more reply to its prompt, computed {_split(cache.computed)}"
    if cache.changed:
        prompt += f", changed in {where(cache.changed)}, token {cache.changed.token}"
    reply = f"reply {report.completion_tokens} ({report.outcome})"
    if report.first_token_seconds is not None:
        reply += f", first token {report.first_token_seconds:.2f} s"
    if gaps := report.token_gaps:
        reply += f", {1000 * sum(gaps) / len(gaps):.0f} ms a token"
    return f"{', '.join(who)} | {prompt} | {reply}, {report.seconds:.2f} s in all"


def where(change: Change) -> str:
    if change.part != "message":
        return f"the {change.part}"
    place = f"message {change.message}"
    if role := change.role:
        place += f" ({role if role.isascii() and role.isalpha() else _quote(role)})"
    return place if change.offset is None else f"{place} at character {change.offset}"


def _split(tokens: Mapping[str, int]) -> str:
    parts = ", ".join(f"{name} {count}" for name, count in tokens.items() if count)
    return f"{sum(tokens.values())} ({parts})" if parts else "0"


def _quote(text: str) -> str:
    """In printable ASCII, so that it can neither start a line nor steer a terminal."""
    return json.dumps(text if len(text) <= 80 else text[:77] + "...")
