"""What is known of a request once it has ended, for logs, metrics and the dashboard."""

from collections.abc import Callable
from dataclasses import dataclass

from warmturn.api.caller import Caller
from warmturn.api.results import Explanation


@dataclass(frozen=True)
class Report:
    """One for each reply of a call. It holds none of the user's text but what `caller` has."""

    caller: Caller
    # The same number for the turns of one history, found from content. 0 if it never ran.
    history_id: int
    started: float  # Unix time
    seconds: float
    outcome: str  # stop, length, tool_calls, cancelled or error
    prompt_tokens: int
    completion_tokens: int
    cache: Explanation
    first_token_seconds: float | None
    token_gaps: tuple[float, ...]  # seconds between one token and the next
    # One more reply to a prompt that has its own report. `cache` has only the work that it added.
    repeat: bool = False


# Called on the engine's thread, so it must not block.
Observer = Callable[[Report], object]
