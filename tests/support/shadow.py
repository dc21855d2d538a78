"""The real cache and scheduler over a memory of numbers, with copies that end when a test says.

Each position's state is a hash of its salt and prefix, so any wrong byte is seen at once.
"""

import integrity
import numpy as np

from warmturn.cache import CacheConfig, CacheManager, TierConfig, make_policy
from warmturn.core import commands as do
from warmturn.core.layout import Layout, ceil_div
from warmturn.core.request import Mark, Prompt
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.scheduler import Scheduler, SchedulerConfig, divide
from warmturn.store.remote.catalog import Catalog
from warmturn.store.remote.objects import name as key_name

PAGE, WINDOW, JUNK = 4, 6, -1
FULL, SLIDING, RECURRENT = StateClass
SHAPES = {
    "three": [FULL, SLIDING, SLIDING, RECURRENT],
    "full": [FULL],
    "window": [FULL, SLIDING],
    "recurrent": [FULL, RECURRENT],
    "no full": [SLIDING, RECURRENT],
}


def layout_of(shape):
    sizes = {FULL: (64,), SLIDING: (64,), RECURRENT: (600,)}
    parts = (Part(i, "x", kind, sizes[kind], "float32") for i, kind in enumerate(SHAPES[shape]))
    return Layout(StateSpec(tuple(parts), WINDOW), PAGE)


def states(tokens, salt):
    """The state after each token."""
    chain = [len(salt) + 1]
    for token in tokens:
        chain.append((chain[-1] * 1_000_003 + int(token) + 1) % (2**61 - 1))
    return np.array(chain[1:], np.int64)


def packed_size(record):
    """Anything from 0.4 of the raw size up. Some objects do not shrink."""
    size = int(record.nbytes * (0.4 + record.key[0] / 400))
    return size if 0 < size < record.nbytes else None


def stamp(record):
    return int.from_bytes(record.key[:7])


class Table:
    """What the catalog asks of a store, over the remote tier's dictionary."""

    def __init__(self, objects):
        self.objects, self.client, self.flags = objects, self, set()

    def has_all_pieces(self, records, every_part=False):
        return [record.key in self.objects for record in records]

    def first_pieces(self, record):
        return [key_name(record.key)]

    def present(self, keys):
        return [k in self.flags or bytes.fromhex(k.split("/")[2]) in self.objects for k in keys]

    def put(self, key, value):
        self.flags.add(key)


class Shadow:
    def __init__(
        self,
        shape="three",
        pages=400,
        lower=(),
        chunk=16,
        policy="default",
        beside=None,
        pack="none",
        **tuning,
    ):
        """`lower` gives each lower tier's size in pages. The last is durable.

        A shadow that runs `beside` another shares that one's disk and remote tier.
        """
        self.layout = layout = layout_of(shape)
        capacity = divide(layout, pages * layout.page_bytes, 4, chunk, 10**6)
        names = ("host", "disk")[2 - len(lower) :]
        tiers = [TierConfig("packed", 0, on_device=True)]
        for name, size in zip(names, lower, strict=True):
            tiers.append(TierConfig(name, size * layout.page_bytes, durable=name == "disk"))
        tiers = [tier.packing(pack, unpack_rate=1e12) for tier in tiers]
        tiers = tuple(tier for tier in tiers if tier.is_in_use)
        small = {"interval": 8, "slack": 4, "near": 2, "object_bytes": 3 * layout.page_bytes}
        self.config = CacheConfig(
            layout, "model", capacity.pages, tiers, poison=True, **small | tuning
        )
        self.plan, self.policy = SchedulerConfig(capacity, chunk), policy
        self.context, self.now = capacity.context, 0.0
        self.objects = [{} for _ in self.config.source_names]
        self.packed_bytes = [{} for _ in self.config.source_names]  # by tier and key
        self.packed_pages = {}  # by key; each of an object's pages holds its `stamp`
        self.alone = beside is None
        if beside:
            beside.alone = False
            for tier, name in enumerate(self.config.source_names):
                if name in ("disk", "remote"):
                    self.objects[tier] = beside.objects[tier]
                    self.packed_bytes[tier] = beside.packed_bytes[tier]
        self.on_delete = lambda tier, key: None
        self.catalog = Catalog(Table(self.objects[-1]), layout, cell=10)
        self.start()

    def start(self):
        """Start as a new process would, with nothing but the durable tier."""
        self.cache = CacheManager(self.config, make_policy(self.policy, self.config))
        self.scheduler = Scheduler(self.plan, self.cache)
        self.memory = np.full((self.config.pages, PAGE), JUNK)
        self.slots = np.full(self.plan.capacity.slots, JUNK)
        self.copies, self.revoked, self.requests = [], set(), {}
        for tier, config in enumerate(self.config.lower, 1):
            if not config.durable:
                self.objects[tier].clear()
            written = {record: 0.0 for record, _ in self.objects[tier].values()}
            self.cache.recover(tier, written, packed_bytes=self.packed_bytes[tier])

    def send(self, tokens, new=1, marks=(), salt="", store=True):
        marks = tuple(mark if isinstance(mark, Mark) else Mark(mark) for mark in marks)
        prompt = Prompt(np.array(tokens, np.int32), marks, salt, cacheable=store)
        sequence = self.scheduler.add(prompt, self.now)
        self.requests[sequence] = (salt, min(self.context, len(tokens) + new))
        return sequence

    def end(self, sequence, stop="stop"):
        del self.requests[sequence]
        self.scheduler.finish(sequence, stop, self.now)

    def ask(self, tokens, new=1, marks=(), salt=""):
        """Run one request to its end, and return its allocation."""
        sequence = self.send(tokens, new, marks, salt)
        self.settle()
        return sequence.allocation

    def settle(self):
        for _ in range(10_000):
            self.step()
            if not (self.requests or self.copies):
                self.execute()
                if not self.copies:
                    return integrity.check_idle(self.cache)
            while self.copies:
                self.finish_copy(0)
        raise AssertionError("the scheduler is stuck")

    def step(self):
        self.now += 0.001
        step = self.scheduler.schedule(self.now)
        self.execute()
        assert sum(len(work.span.tokens) for work in step) <= self.plan.step_tokens
        for sequence, span, _ in step:
            self._compute(span, states(sequence.tokens.ids[: span.end], self.requests[sequence][0]))
        self.scheduler.update(step, self.now)
        for sequence, span, _ in step:
            if span.logits:
                sequence.append(sequence.length % 3)
                if sequence.length >= self.requests[sequence][1]:
                    self.end(sequence)
        return step

    def execute(self):
        for command in self.cache.take_commands(self.now):
            match command:
                case do.Copy() | do.Find() | do.Survey():
                    self.copies.append(command)
                case do.Revoke(copy_id):
                    self.revoked.add(copy_id)
                case do.Delete(tier, key):
                    self.on_delete(tier, key)
                    self.objects[tier].pop(key, None)
                case do.ClonePages(source, target):
                    self.memory[target] = self.memory[source]
                case do.SaveState(slot, pages):
                    self.memory[pages] = self.slots[slot]
                case do.RestoreState(slot, None):
                    self.slots[slot] = 0
                case do.RestoreState(slot, pages):
                    [self.slots[slot]] = set(self.memory[pages].ravel())
                case do.Poison(pages):
                    self.memory[pages] = JUNK

    def finish_copy(self, index, fail=False):
        """Carry out a copy only now, however long ago it was asked for."""
        self.execute()
        copy = self.copies.pop(index)
        if not isinstance(copy, do.Copy):
            records = None if fail else self.catalog.answer(copy)
            self.cache.answered(do.Found(copy.id, records), self.now)
            return
        record, fault, packed_bytes = copy.record, None, None
        if copy.target in self.config.durable_tiers:
            self._notice_gaps(copy.target, record)
            self.execute()
        if copy.id in self.revoked:
            fault = do.Fault.SLOW
        elif copy.source and record.key not in self.objects[copy.source]:
            fault = do.Fault.DAMAGED
        elif fail:
            fault = do.Fault.UNWRITTEN if copy.target else do.Fault.DAMAGED
        else:
            packed_bytes = self._move(copy)
        self.cache.answered(do.Copied(copy.id, 1e-6, fault, packed_bytes), self.now)

    def _notice_gaps(self, tier, record):
        """As the disk tier does, before it writes an object whose KV is gone."""
        held, objects = self.objects[tier], self.cache._transfers.objects
        if record.parent in objects and record.parent not in held:
            gone = [key for key in objects if key not in held]
            self.cache.answered(do.Vanished(tier, gone), self.now)

    def _move(self, copy):
        record = copy.record
        if copy.pages is not None:
            cells, part = (copy.pages,), slice(None)
            if record.kind is not RECURRENT:
                cells = _cells(copy.pages, copy.first, copy.first, copy.last)
                part = slice(copy.first - record.start, copy.last - record.start)
        data = self.objects[copy.source][record.key][1] if copy.source else self.memory[cells]
        assert JUNK not in data
        if copy.source == self.config.packed_tier:
            assert (self.memory[self.packed_pages[record.key]] == stamp(record)).all()
        if not copy.target:
            self.memory[cells] = data[part]
            return self.packed_bytes[copy.source].get(record.key)
        held, sizes = self.objects[copy.target], self.packed_bytes[copy.target]
        held[record.key] = (record, data)
        sizes[record.key] = packed_size(record) if copy.pack else None
        if copy.target == self.config.packed_tier:
            assert len(copy.room) * self.layout.page_bytes >= record.nbytes
            filled = ceil_div(sizes[record.key] or record.nbytes, self.layout.page_bytes)
            self.packed_pages[record.key] = copy.room[:filled]
            self.memory[copy.room[:filled]] = stamp(record)
        else:
            size = sum(kept.size_as(sizes.get(key)) for key, (kept, _) in held.items())
            # Each server applies its own quota to what it knows of.
            assert size <= self.config.sources[copy.target - 1].capacity or not self.alone
        return sizes[record.key]

    def _compute(self, span, expected):
        start, end, kept = span.start, span.end, min(span.full_kept, span.end)
        first = max(start, kept)
        self.memory[_cells(span.full, 0, first, end)] = expected[first:, None]
        assert (self.memory[_cells(span.full, 0, 0, end)] == expected[:, None]).all()
        if self.layout.window_columns:
            origin = span.window_start
            # A replay may begin without a window, if it is long enough to make a whole one.
            replays = span.full_kept - origin >= WINDOW - 1
            assert origin == self.layout.window_start(start) or replays
            self.memory[_cells(span.window, origin, start, end)] = expected[start:, None]
            seen = self.memory[_cells(span.window, origin, origin, end)]
            assert (seen == expected[origin:, None]).all()
        if self.layout.state_pages:
            assert self.slots[span.slot] == (expected[start - 1] if start else 0)
            for position, slot in (*span.captures, (end, span.slot)):
                self.slots[slot] = expected[position - 1]


def _cells(table, origin, first, last):
    positions = np.arange(first, last)
    return table[positions // PAGE - origin // PAGE], (positions % PAGE)[:, None]
