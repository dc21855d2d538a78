"""A stand-in for the link to a GPU, whose streams run their work late."""

from collections import deque

import torch

POISON = 0xFF  # a NaN in every float type


class Event:
    def __init__(self, stream):
        self.stream = stream
        self.has_passed = False


class Stream:
    """A queue of work, none of which runs until something calls `advance`."""

    def __init__(self, ignores_waits=False):
        self.queue = deque()
        self.ignores_waits = ignores_waits

    def record_event(self):
        event = Event(self)
        self.issue(lambda: setattr(event, "has_passed", True))
        return event

    def wait_event(self, event):
        if not self.ignores_waits:
            self.issue(lambda: event.stream.run_until(event))

    def issue(self, work):
        self.queue.append(work)

    def advance(self):
        if self.queue:
            self.queue.popleft()()

    def run_until(self, event):
        while not event.has_passed:
            assert self.queue, "two streams wait for each other"
            self.advance()


class EagerStream(Stream):
    """The stream of a real model on the CPU, whose kernels run as they are issued."""

    def issue(self, work):
        work()


class LateLink:
    """Implements `Link`. A copy poisons its target as it begins, and ends in a later turn."""

    def __init__(self, compute, copies=None):
        self.compute = compute
        self.copies = copies or Stream()
        self.blocks, self.buffers, self.copied = [], [], []

    def pinned(self, size):
        self.blocks.append(torch.full([size], POISON, dtype=torch.uint8))
        return self.blocks[-1]

    def mapped(self, pinned):
        return pinned

    def buffer(self, size):
        self.buffers.append(torch.full([size], POISON, dtype=torch.uint8))
        return self.buffers[-1]

    def copy(self, target, source):
        self.copied.append(next(i for i, block in enumerate(self.blocks) if block is source))
        if isinstance(self.compute, EagerStream):
            target.fill_(POISON)  # all earlier kernels have run, so it may begin at once
        self.copies.issue(lambda: target.fill_(POISON))
        self.copies.issue(lambda: target.copy_(source))
