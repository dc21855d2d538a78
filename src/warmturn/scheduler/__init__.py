"""Decides which sequences run in each step, under one token budget. It never touches a tensor.

scheduler       the queue, admission and preemption; start here
sequence        one request, as the scheduler tracks it
batching        divides a step's tokens between the running sequences
blending        gets the chunks of a blended prompt ready, and plans the spans that use them
sessions        keeps the sessions that fit from being evicted by the others, with absences
fairness        shares the server between tenants
idle            prefill that nobody has asked for yet
budget          divides the device's memory between pages and slots, with default_budget
"""

from warmturn.scheduler.batching import Scheduled
from warmturn.scheduler.budget import Capacity, divide
from warmturn.scheduler.config import SchedulerConfig
from warmturn.scheduler.scheduler import Scheduler
from warmturn.scheduler.sequence import Sequence, SequenceStatus

__all__ = [
    "Capacity",
    "Scheduled",
    "Scheduler",
    "SchedulerConfig",
    "Sequence",
    "SequenceStatus",
    "divide",
]
