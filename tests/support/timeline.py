"""Sends requests to a shadow at chosen times."""

import numpy as np

from warmturn.core.request import Hints, Prompt


def turn(shadow, tokens, at, stop="stop", hints=None):
    """One request at a given time, after the background work that falls before it."""
    while (wake := shadow.cache.wake_time()) < at:
        shadow.now = max(shadow.now, wake)
        shadow.settle()
    shadow.now = max(shadow.now, at)
    prompt = Prompt(np.array(tokens, np.int32), hints=hints or Hints())
    sequence = shadow.scheduler.add(prompt, shadow.now)
    shadow.requests[sequence] = ("", 10**6)
    while sequence.length == len(tokens):
        shadow.step()
        while shadow.copies:
            shadow.finish_copy(0)
    shadow.end(sequence, stop)
    shadow.settle()
    return sequence.allocation.reuse
