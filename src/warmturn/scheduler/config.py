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
