"""The request log, which has one line for each reply."""

import json
import logging
from collections.abc import Mapping

from warmturn.api.report import Report
from warmturn.api.results import Change

log = logging.getLogger("warmturn.requests")

_MAX_QUOTED_LENGTH = 80  # characters of a name that a client chose
_MAX_NOTE_LENGTH = 400  # characters of an adaptation or of advice
_MAX_ADAPTATIONS = 12  # of one reply
_ELLIPSIS = "..."


def log_request(report: Report) -> None:
    """Log a reply that has ended."""
    if log.isEnabledFor(logging.INFO):
        log.info("%s", describe(report))


def describe(report: Report) -> str:
    """Return a reply's line: who asked, where the prompt's tokens came from, and how it ended."""
    parts = [_describe_caller(report), _describe_prompt(report), _describe_reply(report)]
    # These two may repeat a name that the client chose, so they are quoted.
    if report.adaptations and not report.repeat:
        parts.append("adapted " + ", ".join(map(json.dumps, list_adaptations(report))))
    if advice := advice_of(report):
        parts.append(f"advice {json.dumps(advice)}")
    return " | ".join(parts)


def list_adaptations(report: Report) -> list[str]:
    """Return the ways in which a history was adapted, bounded in number and in length."""
    notes = [_cut(note, _MAX_NOTE_LENGTH) for note in report.adaptations[:_MAX_ADAPTATIONS]]
    if left_out := len(report.adaptations) - len(notes):
        notes.append(f"and {left_out} more")
    return notes


def advice_of(report: Report) -> str | None:
    """Return what would have avoided the prompt's change, if that is known."""
    change = report.cache.changed
    if change is None or not change.advice:
        return None
    return _cut(change.advice, _MAX_NOTE_LENGTH)


def describe_change(change: Change) -> str:
    """Return where a prompt changed, as in "message 3 (user) at character 7"."""
    if change.part != "message":
        return f"the {change.part}"
    place = f"message {change.message}"
    if role := change.role:
        is_plain = role.isascii() and role.isalpha()
        place += f" ({role if is_plain else _quote(role)})"
    if change.offset is not None:
        place += f" at character {change.offset}"
    return place


def _describe_caller(report: Report) -> str:
    caller = report.caller
    parts = ["not started" if report.history_id is None else f"history {report.history_id}"]
    if caller.tenant:
        parts.append(f"tenant {_quote(caller.tenant)}")
    if caller.session:
        parts.append(f"session {_quote(caller.session)}")
    if caller.subagent:
        parts.append("sub-agent")
    if not caller.cacheable:
        parts.append("not stored")
    return ", ".join(parts)


def _describe_prompt(report: Report) -> str:
    cache = report.cache
    if report.repeat:
        parts = ["one more reply to its prompt"]
    else:
        parts = [
            f"prompt {report.prompt_tokens}",
            f"matched {cache.matched_tokens}",
            f"restored {_total_and_breakdown(cache.restored)}",
        ]
    parts.append(f"computed {_total_and_breakdown(cache.computed)}")
    if cache.changed:
        parts.append(f"changed in {describe_change(cache.changed)}, token {cache.changed.token}")
    return ", ".join(parts)


def _describe_reply(report: Report) -> str:
    parts = [f"reply {report.completion_tokens} ({report.outcome})"]
    if report.first_token_seconds is not None:
        parts.append(f"first token {report.first_token_seconds:.2f} s")
    if gaps := report.token_gaps:
        parts.append(f"{1000 * sum(gaps) / len(gaps):.0f} ms a token")
    parts.append(f"{report.seconds:.2f} s in all")
    return ", ".join(parts)


def _total_and_breakdown(tokens: Mapping[str, int]) -> str:
    """Format token counts as in "80 (host 30, disk 50)"."""
    breakdown = ", ".join(f"{name} {count}" for name, count in tokens.items() if count)
    return f"{sum(tokens.values())} ({breakdown})" if breakdown else "0"


def _quote(text: str) -> str:
    """Quote a client's text in printable ASCII, so it cannot forge a line or control a terminal."""
    return json.dumps(_cut(text, _MAX_QUOTED_LENGTH))


def _cut(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return text[: length - len(_ELLIPSIS)] + _ELLIPSIS
