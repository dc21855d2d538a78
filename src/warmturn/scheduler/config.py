"""The scheduler's limits."""

from dataclasses import dataclass
from math import inf

from warmturn.scheduler.budget import Capacity


@dataclass(frozen=True)
class SchedulerConfig:
    capacity: Capacity
    step_tokens: int  # the most tokens in one step
    decode_interval: int = 0  # decode-only steps between two steps with prefills
    queue_timeout: float = inf  # seconds that a request may wait for its first step
    scheduling: str = "sessions"  # or "fcfs": strictly in order of arrival
    # So many of an image's tokens may have to be in one span, even if that overdraws the step.
    longest_whole_run: int = 0

    @property
    def longest_span(self) -> int:
        return max(self.step_tokens, self.longest_whole_run)
