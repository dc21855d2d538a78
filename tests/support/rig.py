"""Drives the real step loop one step at a time, and holds its every logit against the oracle."""

import tempfile
import threading
import time
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue

import integrity
import numpy as np
import tiny
import torch

from warmturn.core.layout import Layout
from warmturn.core.request import Mark, Prompt, Request, Sampling
from warmturn.core.spec import StateClass
from warmturn.engine import Engine
from warmturn.engine.build import build_loop
from warmturn.models import load_model
from warmturn.settings import Settings

TOLERANCE = 1e-4
PAGE = 4


@cache
def pair(family, dtype="float32", seed=0):
    """A transformers model, and the same weights as warmturn loads them."""
    with tempfile.TemporaryDirectory() as folder:
        hf_model = tiny.save(family, folder, seed)
        return hf_model, load_model(Path(folder), "auto", dtype)


def words(count, seed):
    return np.random.default_rng(seed).integers(3, 128, count).tolist()


class Turn:
    """A request and all that came of it."""

    calls_tools = False
    at_call_boundary = False

    def __init__(self, tokens, new, marks, salt, seed, temperature=1.0, **prompt):
        marks = tuple(mark if isinstance(mark, Mark) else Mark(mark) for mark in marks)
        self.prompt, self.reply, self.logits, self.outcome = list(tokens), [], [], None
        self.offered = []  # the last step's logits, for its token and its drafts
        self.computed = 0  # prompt tokens that really went through the model
        sent = Prompt(np.array(tokens, np.int32), marks, salt, **prompt)
        self.request = Request(sent, Sampling(new, temperature, seed=seed), self)

    def offer(self, span, rows):
        """A span with a placeholder runs before the last step's token has come."""
        self.offered = self.offered + rows if span.has_placeholder else rows

    def token(self, token):
        self.reply.append(token.id)
        if self.offered:
            self.logits.append(self.offered.pop(0))
        return False

    def finish(self, outcome):
        assert self.outcome is None
        self.outcome = outcome

    @property
    def history(self):
        return self.prompt + self.reply

    @property
    def reuse(self):
        return self.outcome.reuse

    @property
    def cached(self):
        return self.reuse.cached_tokens


class Waited(Turn):
    def __init__(self, tokens, new, **prompt):
        super().__init__(tokens, new, (), "", 0, **prompt)
        self.started, self.ended = threading.Event(), threading.Event()

    def token(self, token):
        self.started.set()
        return super().token(token)

    def finish(self, outcome):
        super().finish(outcome)
        self.ended.set()


def open_engine(**settings):
    return Engine(
        pair("lara_mini")[1], Settings(**{"device_cache": 2**25, "disk_cache": 0} | settings)
    )


class Rig:
    """An engine on tiny pages, with freed memory poisoned. `folder` turns the disk on."""

    def __init__(self, family="lara_mini", folder=None, *, pages=2000, model=None, **options):
        self.hf_model, self.model = pair(family)
        self.model = model or self.model
        self.layout = Layout(self.model.spec, PAGE)
        fields = {name: options.pop(name) for name in [*options] if hasattr(Settings, name)}
        self.settings = Settings(
            **{
                "device_cache": pages * self.layout.page_bytes + 6 * self.layout.slot_bytes,
                "disk_cache": 2**30 if folder else 0,
                "cache_dir": folder,
                "step_tokens": 128,
                "decode_interval": 0,
                "max_running": 8,
                "async_scheduling": False,  # on a GPU too, since many tests count on single steps
                # Not by measurement, and with no packed tier to shift the numbers of the others.
                "pack": "host,disk,remote",
            }
            | fields
        )
        self.tuning = {"poison": True, "interval": 32, "slack": 16, "near": 4} | options
        self.turns = {}
        self._open()

    def _open(self):
        self.answers = SimpleQueue()
        team = self._start_team()
        self.loop = build_loop(
            self.model, self.settings, self.answers.put, page_tokens=PAGE, team=team, **self.tuning
        )
        self.runner = team.leader.runner if team else self.loop._runner._runner
        self.runner._model = self  # so that `forward` sees every step
        self.context = self.loop.scheduler.config.capacity.context
        self.cache, self.scheduler = self.loop.cache, self.loop.scheduler
        self.executor, self.ledger = self.runner._executor, self.cache.ledger
        self.device, self.steps = self.model.device, []

    def _start_team(self):
        """`ranked.RankedRig` has several ranks."""

    def forward(self, spans, memory, tape=None, **fed):
        logits = self.model.forward(spans, memory, tape, **fed)
        by_slot = {sequence.slot: r for r, sequence in self.loop.sequences.items()}
        rows = iter(logits.cpu())
        for span in spans:
            if span.slot not in by_slot:
                continue  # idle prefill and the probe are no request's, and run alone
            turn = self.turns[by_slot[span.slot]]
            turn.computed += max(0, min(span.end, len(turn.prompt)) - span.start)
            turn.offer(span, [next(rows) for _ in range(span.logits)])
        self.steps.append([(span.start, span.end) for span in spans])
        return logits

    def send(self, tokens, new=3, marks=(), salt="", **prompt):
        turn = Turn(tokens, new, marks, salt, seed=len(self.turns), **prompt)
        self.add(turn)
        return turn

    def add(self, turn):
        self.turns[turn.request] = turn
        self.loop.add(turn.request)

    def allocation(self, turn):
        return self.loop.sequences[turn.request].allocation

    def cancel(self, turn):
        self.loop.end(turn.request, "cancelled")

    def step(self):
        self._receive(0 if self.loop.step() else 0.002)

    def until(self, done):
        deadline = time.monotonic() + 300
        while not done():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def wait(self, *turns):
        """Run the turns to their ends, and check their answers."""
        self.until(lambda: all(turn.outcome for turn in turns))
        for turn in turns:
            assert not isinstance(turn.outcome, Exception), turn.outcome
            assert self.error(turn) < TOLERANCE

    def ask(self, tokens, new=3, marks=(), salt="", **prompt):
        """One whole request, whose answer is right and whose reported hit is the work skipped."""
        turn = self.send(tokens, new, marks, salt, **prompt)
        self.wait(turn)
        assert len(turn.reply) == new
        assert turn.computed == len(tokens) - turn.cached == sum(turn.reuse.computed.values())
        return turn

    def error(self, turn):
        if not turn.logits:
            return 0.0
        expected = tiny.oracle(self.hf_model, turn.history[:-1])[len(turn.prompt) - 1 :]
        return (torch.stack(turn.logits) - expected).abs().nan_to_num(torch.inf).max().item()

    def settle(self):
        """Let the copies and the engine's own work end, and check that nothing has leaked."""
        self.step()
        assert not self.loop.sequences
        self.until(lambda: not self.cache.busy and not self.loop.busy)
        integrity.check_idle(self.cache)

    def close(self, flush=True):
        if flush:
            self.cache.save_all()
            self.settle()
        self.loop.close()

    def restart(self, flush=True):
        self.close(flush)
        self._open()

    def push_down(self, tier):
        """Evict every point from the tiers above `tier`, without waiting for the stores."""
        for above in range(tier):
            for point in [
                p for node in self.cache._tree for p in node.points if above in p.kv_tiers
            ]:
                self.cache._residency.offload(point, above + 1)
                self.cache._residency.drop(point, above)

    def points(self, tier=0):
        return [p for node in self.cache._tree for p in node.points if tier in p.resume_tiers]

    def files(self):
        return sorted(self.settings.cache_dir.rglob("*.state"))

    def _receive(self, timeout):
        try:
            while True:
                self.cache.answered(self.answers.get(timeout=timeout), time.monotonic())
                timeout = 0
        except Empty:
            pass


def state_of(rig, position):
    """Every byte that the device holds for the point at `position` of its only path."""
    [point] = [point for point in rig.points() if point.position == position]
    pool, resolve, size = rig.executor.pool, rig.cache._pool.resolve, rig.layout.page_tokens
    tables = {
        StateClass.FULL: (
            resolve(rig.cache._residency.device_table(point.node.path(), position)),
            0,
        ),
        StateClass.WINDOW: (point.window_pages, rig.layout.window_start(position)),
    }
    if point.recurrent_pages is not None:
        tables[StateClass.WINDOW] = (resolve(point.window_pages), tables[StateClass.WINDOW][1])
        pool.restore_state(0, resolve(point.recurrent_pages))
    found = {}
    for part in rig.model.spec.parts:
        key, rows = (part.layer, part.name), [0]
        if part.kind in tables:
            table, first = tables[part.kind]
            pages = table[:, pool.columns[key]]
            rows = [
                pages[at // size - first // size] * size + at % size
                for at in range(first, position)
            ]
        found[key] = pool.tensors[key][torch.tensor(rows)].view(torch.uint8).cpu()
    return found
