"""The summary of a reply that has ended, for the log, the metrics and the dashboard."""

from collections.abc import Callable
from dataclasses import dataclass

from warmturn.api.caller import Caller
from warmturn.api.results import Explanation


@dataclass(frozen=True)
class Report:
    """What happened to one reply. The only text from the client in it is what `caller` holds."""

    caller: Caller
    # All turns of one conversation have the same id, which the cache infers from their content.
    # It is None if the reply never ran, or ended in an error.
    history_id: int | None
    started: float  # Unix time
    seconds: float  # from the start to the end of the reply
    outcome: str  # stop, length, tool_calls, cancelled or error
    prompt_tokens: int
    completion_tokens: int
    cache: Explanation
    first_token_seconds: float | None
    token_gaps: tuple[float, ...]  # seconds between one token and the next
    # True for the second and later replies to one prompt. The first reply's report accounts for
    # the prompt, so `cache` here has only the work that this reply added.
    repeat: bool = False
    adaptations: tuple[str, ...] = ()  # as in `Usage`


# Receives each report. It is called on the engine's thread, so it must not block.
Observer = Callable[[Report], object]
