"""Plays seeded steps on the real cache and scheduler, and fails on any broken promise.

    python tests/support/machine.py [--steps 1000000] [--seed 0]

A step is a request (a turn, fork, edit or stranger), a model step, a call boundary, a cancel,
copies that end late or fail, a lost object or folder, a pause, a kill or a clean restart, on one of
up to three servers that share a disk and a remote store.

- No wrong state: `Shadow` checks every value that a step reads.
- No leak: `integrity` recounts every page and byte, every few steps and once all is idle.
- No lost save: see `Saves`.
"""

import argparse
import math
import random
import time
from collections import Counter
from itertools import cycle

import integrity
import numpy as np
from shadow import SHAPES, Shadow

from warmturn.cache import TierConfig
from warmturn.cache.index.keys import root_key
from warmturn.cache.tiers.prefetch import DuePrefetch
from warmturn.core.request import Mark, Prompt
from warmturn.core.step import Capture
from warmturn.core.tokens import TokenBuffer

SALTS = {root_key("model", salt): salt for salt in ("", "other")}
ROOMY = 10**6  # pages
GAME_STEPS = 400
RECOUNT_EVERY = 3  # steps


class Saves:
    """What has been saved to the disk, whichever server wrote it.

    - While its files are there, a save hits whole after a restart.
    - With room to spare, no file is deleted but a damaged one.
    - With room to spare, a running server hits what it has saved or found, until its disk fails.
    """

    def __init__(self, shadow, roomy):
        self.tier, self.roomy = len(shadow.config.lower), roomy
        self.files = shadow.objects[self.tier]
        self.damaged = set()  # keys
        self.keys = {}  # for each salt and history, those of its files
        self.known = {}  # for each server, the saves that it should hit
        self.checked = 0

    def note(self, shadow):
        """Take in the points whose last write has ended."""
        for node in shadow.cache._tree:
            for point in node.points:
                if self.tier in point.resume_tiers:
                    self._note_point(shadow, point)

    def deleted(self, tier, key):
        if tier == self.tier and key in self.files:
            assert not self.roomy or key in self.damaged, "a file was deleted with room to spare"
            self.forget(key)

    def forget(self, key):
        self.damaged.discard(key)
        self.keys = {save: keys for save, keys in self.keys.items() if key not in keys}

    def check_restarted(self, shadow):
        self.known[shadow] = set(self.keys)
        for save in list(self.keys)[-40:]:
            self.check(shadow, save)

    def check_running(self, shadow, rng):
        failed = any(tier == "disk" for tier, _ in shadow.cache.ledger.faults)
        saves = [save for save in self.keys if save in self.known.get(shadow, ())]
        if self.roomy and saves and not failed:
            self.check(shadow, rng.choice(saves))

    def check(self, shadow, save):
        salt, tokens = save
        prompt = Prompt(np.array([*tokens, 0], np.int32), salt=salt, cacheable=False)
        allocation = shadow.cache.arrive(prompt, TokenBuffer(prompt.tokens), shadow.now)
        hit = shadow.cache.lookup(allocation, math.inf)
        shadow.cache.release(allocation, "cancelled", shadow.now)
        assert hit.kv_reused == len(tokens), f"{hit.kv_reused} of {len(tokens)} saved tokens hit"
        self.checked += 1

    def _note_point(self, shadow, point):
        objects = [stored for node in point.node.path() for stored in node.kv_objects]
        objects = [stored for stored in objects if stored.first < point.position] + list(
            point.snapshot_objects
        )
        keys = {stored.record.key for stored in objects}
        if all(self.tier in stored.present for stored in objects) and keys <= self.files.keys():
            save = history_of(point)
            self.keys[save] = keys
            self.known.setdefault(shadow, set()).add(save)


def history_of(point):
    tokens = np.concatenate([node.tokens for node in point.node.path()])[: point.position]
    return SALTS[point.node.root], tuple(tokens.tolist())


class Machine:
    """One game, on a cache whose sizes the seed chooses."""

    def __init__(self, shape, seed):
        self.rng = rng = random.Random(f"{shape} {seed}")
        lower = rng.choice([(), (40,), (400,), (50, 150), (200, 2000), (ROOMY,), (60, ROOMY)])
        options = {
            "pages": rng.choice([45, 70, 200]),
            "lower": lower,
            "policy": rng.choice(["default", "default", "lru"]),
            "ghost_bytes": rng.choice([0, 30_000, 10**8]),
            "save_delay": rng.choice([0, 1]),
            "remote": TierConfig("remote", 2**40, pack=True) if seed % 2 else None,
            "pack": rng.choice(["none", "all", "all", "auto", "device"]),
        }
        self.servers = []
        for _ in range(rng.choice([1, 1, 2, 3])):
            beside = self.servers[0] if self.servers else None
            chunk = rng.choice([3, 16, 40])
            self.servers.append(Shadow(shape, chunk=chunk, beside=beside, **options))
        self.shadow = self.servers[0]  # the one that moves
        self.saves = Saves(self.shadow, ROOMY in lower) if lower else None
        for server in self.servers if self.saves else ():
            server.on_delete = self.saves.deleted
        self.faulty = rng.random() < 0.6  # whether its stores fail
        self.histories = []  # each a sequence, and the cache that it was sent to
        self.counts = Counter()

    def send(self):
        """A next turn, a retry, a fork or edit at any place, or a stranger."""
        rng, shadow = self.rng, self.shadow
        old, salt = [], rng.choice(["", "", "", "other"])
        if self.saves and self.saves.keys and rng.random() < 0.2:
            salt, old = rng.choice(list(self.saves.keys))
        elif self.histories:
            old = rng.choice(self.histories[-5:])[0].tokens.ids.tolist()
        near_end = max(0, len(old) - rng.randint(1, 5))
        kept = rng.choice([0, len(old), len(old), near_end, rng.randint(0, len(old))])
        tokens = [*old[:kept], *(rng.randrange(3) for _ in range(rng.choice([0, 1, 5, 30])))]
        tokens = tokens[: min(120, shadow.context - 1)] or [0]
        places = sorted(rng.randint(0, len(tokens)) for _ in range(rng.randrange(4)))
        marks = [Mark(place, anchor=rng.random() < 0.3) for place in places]
        if len(shadow.requests) < 6:
            new, store = rng.choice([1, 3, 25]), rng.random() > 0.1
            self.histories.append((shadow.send(tokens, new, marks, salt, store), shadow.cache))

    def step(self):
        self.shadow.step()

    def cancel(self):
        if self.shadow.requests:
            stop = self.rng.choice(["cancelled", "tool_use"])  # the second keeps a call boundary
            self.shadow.end(self.rng.choice(list(self.shadow.requests)), stop)

    def call_boundary(self):
        for sequence in self.shadow.scheduler.running:
            if sequence.is_decoding:
                capture = Capture(sequence.length - 1, sequence.slot)
                self.shadow.cache.save_call_boundary(sequence.allocation, capture, self.shadow.now)

    def copy(self):
        for _ in range(self.rng.choice([1, 4, 30])):
            if self.shadow.copies:
                index = self.rng.randrange(len(self.shadow.copies))
                fail = self.faulty and self.rng.random() < 0.02
                record = getattr(self.shadow.copies[index], "record", None)
                if fail and record and self.saves:
                    self.saves.damaged.add(record.key)
                self.shadow.finish_copy(index, fail)

    def lose(self):
        """An object of any tier, or now and then all of a tier's."""
        objects = self.rng.choice(self.shadow.objects)
        if not (self.faulty and objects):
            return
        everything = self.rng.random() < 0.2
        for key in list(objects) if everything else [self.rng.choice(list(objects))]:
            del objects[key]
            if self.saves and objects is self.saves.files:
                self.saves.forget(key)

    def pause(self):
        self.shadow.now += self.rng.choice([1.5, 20])
        if self.saves:
            self.saves.note(self.shadow)
            self.saves.check_running(self.shadow, self.rng)

    def prefetch(self):
        cache = self.shadow.cache
        visits = [
            sequence.allocation.visit for sequence, sent_to in self.histories if sent_to is cache
        ]
        if ended := [visit for visit in visits if visit.stop]:
            visit = self.rng.choice(ended)
            cache._prefetch(DuePrefetch(visit, visit.prompt_length - 1, math.inf), self.shadow.now)

    def switch(self):
        self.shadow = self.rng.choice(self.servers)

    def kill(self):
        self._count(self.shadow)
        if self.saves:
            self.saves.note(self.shadow)
        self.shadow.start()
        if self.saves:
            self.saves.check_restarted(self.shadow)

    def restart(self):
        """With room and a sound disk, all that it could resume before, it can resume after."""
        shadow = self.shadow
        while shadow.requests:
            self.cancel()
        shadow.settle()
        held = [history_of(p) for node in shadow.cache._tree for p in node.points if p.resume_tiers]
        shadow.cache.save_all()
        shadow.settle()
        self.kill()
        if self.saves and self.saves.roomy and not self.faulty:
            for save in held:
                self.saves.check(shadow, save)

    def run(self, steps):
        """Return how many of each thing happened."""
        weights = {self.send: 15, self.step: 55, self.cancel: 2, self.copy: 20, self.lose: 1}
        weights |= {self.pause: 4, self.prefetch: 3, self.switch: 2, self.call_boundary: 8}
        weights |= {self.kill: 0.6, self.restart: 0.4}
        moves = self.rng.choices(list(weights), list(weights.values()), k=steps)
        for number, move in enumerate(moves):
            move()
            if number % RECOUNT_EVERY == 0:
                integrity.check(self.shadow.cache)
            self.counts[move.__name__] += 1
        for server in self.servers:
            server.settle()
            self._count(server)
        self.counts["saves checked"] += self.saves.checked if self.saves else 0
        return self.counts

    def _count(self, server):
        ledger = server.cache.ledger
        self.counts.update({f"tokens from {tier}": n for tier, n in ledger.restored.items()})
        self.counts.update({f"tokens {cause}": n for cause, n in ledger.computed.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first game")
    args = parser.parse_args()
    started, counts = time.process_time(), Counter()
    games = range(args.seed, args.seed + math.ceil(args.steps / GAME_STEPS))
    for seed, shape in zip(games, cycle(SHAPES)):
        try:
            counts += Machine(shape, seed).run(GAME_STEPS)
        except Exception as error:
            error.add_note(f"in Machine({shape!r}, {seed}).run({GAME_STEPS})")
            raise
    for name, count in sorted(counts.items()):
        print(f"{count:12,} {name}")
    seconds = time.process_time() - started
    print(f"{len(games) * GAME_STEPS:,} steps in {seconds:.0f} s of CPU, and no promise broken")


if __name__ == "__main__":
    main()
