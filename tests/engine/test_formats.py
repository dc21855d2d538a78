"""Files of every stored format still open whole. Each version has a fixture that never changes."""

import shutil
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch

from warmturn.cache import Cache, CacheConfig, TierConfig
from warmturn.layout import Layout
from warmturn.request import Prompt
from warmturn.spec import Part, StateClass, StateSpec
from warmturn.store.disk import DiskTier
from warmturn.store.mover import Store
from warmturn.store.pool import DevicePool

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The fixture holds tokens 0 to 9, under the salt "salt". Part i has 100 i + p at position p.
PARTS = [
    Part(layer, name, kind, (2,), "float32")
    for layer, kind in enumerate(StateClass)
    for name in ("a", "b")
]


def open_cache(folder):
    layout, answers = Layout(StateSpec(tuple(PARTS), window=4), page_tokens=16), SimpleQueue()
    cache = Cache(CacheConfig(layout, "f" * 64, 20, (TierConfig("disk", 2**20, durable=True),)))
    disk = DiskTier(folder, "f" * 64, 2**20)
    cache.recover(1, disk.scan())
    store = Store(DevicePool(layout, 20, 1, torch.device("cpu")), [disk], answers.put)

    def settle():
        store.execute(cache.drain(0))
        while cache.transfers.busy:
            cache.copied(answers.get(timeout=60), 0)
            store.execute(cache.drain(0))

    return cache, store.pool, settle


def test_objects_of_version_1(tmp_path):
    shutil.copytree(FIXTURES / "cache" / "v1", tmp_path / "v1")
    cache, pool, settle = open_cache(tmp_path)
    lease = cache.arrive(Prompt(np.arange(11, dtype=np.int32), salt="salt"), 0)
    assert cache.admission.admit(lease, cache.admission.lookup(lease, 0), 0, 1, 0)
    settle()
    assert lease.reuse.restored == {"disk": 10}
    for index, part in enumerate(PARTS):
        table, positions = {
            StateClass.FULL: (lease.full, np.arange(10)),
            StateClass.WINDOW: (lease.window, np.arange(7, 10)),
            StateClass.RECURRENT: (None, np.array([10])),
        }[part.kind]
        rows = [0] if table is None else cache.pool.resolve(table)[0, 0] * 16 + positions
        found = pool.tensors[part.layer, part.name][rows]
        assert found.tolist() == [[100 * index + at] * 2 for at in positions]
