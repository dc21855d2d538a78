"""Times a load of one history from the host tier into scattered pages, without a model."""

from queue import SimpleQueue

import numpy as np
import torch

from benchmarks.gpu.models import Model
from benchmarks.gpu.timing import median_seconds
from warmturn.cache import CacheConfig
from warmturn.core.commands import DEVICE, Answer, Copied, Copy, Record
from warmturn.core.layout import Layout
from warmturn.core.spec import PageTable, StateClass
from warmturn.store.device_pool import DevicePool
from warmturn.store.executor import CommandExecutor
from warmturn.store.host import HostTier

_HOST = 1
_SAMPLES = 7


def load_rate(model: Model) -> float:
    """Return the bytes a second at which a deep history's raw state reaches the device."""
    layout = Layout(model.spec)
    tokens = model.cases.deep
    page_count = layout.blocks(tokens) + layout.state_pages
    # No two pages are in order, as in a pool that has been in use for long.
    pages = np.random.default_rng(0).permutation(page_count)[:, None]
    objects = _objects(layout, tokens, pages)
    nbytes = sum(record.nbytes for record, _ in objects)
    host = HostTier(sum(record.size for record, _ in objects), model.device)
    for record, _ in objects:
        host.write(record, torch.zeros(record.nbytes, dtype=torch.uint8))
    answers: SimpleQueue[Answer] = SimpleQueue()
    executor = CommandExecutor(DevicePool(layout, page_count, 1, model.device), [host], answers.put)

    def load() -> None:
        executor.execute(
            Copy(record, _HOST, DEVICE, table, record.start, record.end)
            for record, table in objects
        )
        for _ in objects:
            answer = answers.get()
            assert isinstance(answer, Copied) and answer.fault is None, answer

    try:
        return nbytes / median_seconds(load, _SAMPLES)
    finally:
        executor.close()


def _objects(layout: Layout, tokens: int, pages: PageTable) -> list[tuple[Record, PageTable]]:
    """Cut a history into stored objects of the cache's own size, each with its pages."""

    def record(kind: StateClass, start: int, end: int) -> Record:
        key = f"{kind} {start}".encode()
        nbytes = layout.object_bytes(kind, end - start)
        return Record(key, b"", b"", kind, start, end, np.zeros(0, np.int32), nbytes)

    objects = []
    size = CacheConfig(layout, "", len(pages)).object_tokens
    for start in range(0, tokens, size):
        end = min(start + size, tokens)
        table = pages[start // layout.page_tokens : layout.blocks(end)]
        objects.append((record(StateClass.FULL, start, end), table))
    if layout.state_bytes:
        snapshot = record(StateClass.RECURRENT, tokens, tokens)
        objects.append((snapshot, pages[layout.blocks(tokens) :]))
    return objects
