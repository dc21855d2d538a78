"""Random interleavings of requests, cancels, late and failing copies, lost objects and crashes."""

import math
import random

import integrity
import pytest
from shadow import SHAPES, Shadow

from warmturn.cache import TierConfig


class Machine:
    def __init__(self, shape, seed):
        self.rng = rng = random.Random(f"{shape} {seed}")
        lower = rng.choice([(), (40,), (400,), (50, 150), (200, 2000)])
        self.shadow = Shadow(
            shape,
            rng.choice([45, 70, 200]),
            lower,
            chunk=rng.choice([3, 16, 40]),
            policy=rng.choice(["default", "default", "lru"]),
            ghost_bytes=rng.choice([0, 30_000, 10**8]),
            save_delay=rng.choice([0, 1]),
            remote=TierConfig("remote", 2**40) if seed % 2 else None,
        )
        self.histories, self.visits = [], set()

    def send(self):
        rng, shadow = self.rng, self.shadow
        old = rng.choice(self.histories[-5:]).tokens.tolist() if self.histories else []
        tokens = old[: rng.choice([0, len(old), len(old), rng.randint(0, len(old))])]
        tokens += [rng.randrange(3) for _ in range(rng.choice([0, 1, 5, 30]))]
        tokens = tokens[: min(120, shadow.context - 1)] or [0]
        marks = sorted(rng.randint(0, len(tokens)) for _ in range(rng.randrange(4)))
        if len(shadow.requests) < 6:
            salt = rng.choice(["", "", "", "other"])
            new, store = rng.choice([1, 3, 25]), rng.random() > 0.1
            self.histories.append(shadow.send(tokens, new, marks, salt, store))
            self.visits.add(self.histories[-1].visit)

    def step(self):
        self.shadow.step()

    def cancel(self):
        if self.shadow.requests:
            self.shadow.end(self.rng.choice(list(self.shadow.requests)), "cancelled")

    def copy(self):
        for _ in range(self.rng.choice([1, 4, 30])):
            if self.shadow.copies:
                index = self.rng.randrange(len(self.shadow.copies))
                self.shadow.finish_copy(index, fail=self.rng.random() < 0.02)

    def lose(self):
        if objects := self.rng.choice(self.shadow.objects):
            del objects[self.rng.choice(list(objects))]

    def pause(self):
        self.shadow.now += self.rng.choice([1.5, 20])

    def prefetch(self):
        cache = self.shadow.cache
        if ended := [h.visit for h in self.histories if h.visit.stop and h.visit in self.visits]:
            visit = self.rng.choice(ended)
            cache.admission.prefetch(visit, visit.length - 1, math.inf, self.shadow.now)

    def crash(self):
        self.visits.clear()
        self.shadow.start()

    def run(self, moves):
        weights = {self.send: 15, self.step: 55, self.cancel: 2, self.copy: 20, self.lose: 1}
        weights |= {self.pause: 4, self.prefetch: 3, self.crash: 0.5}
        for move in self.rng.choices(list(weights), list(weights.values()), k=moves):
            move()
            integrity.check(self.shadow.cache)
        self.shadow.settle()


@pytest.mark.parametrize("shape", SHAPES)
def test_no_state_is_wrong_no_page_is_reused_and_no_lease_leaks(shape):
    tiers = set()
    for seed in range(12):
        machine = Machine(shape, seed)
        machine.run(400)
        tiers |= set(machine.shadow.cache.ledger.restored)
    assert {"device", "disk", "remote"} <= tiers
