"""A GPU's way to copy state, in a few large transfers. Without a GPU, the CPU is made to use it."""

from queue import SimpleQueue

import numpy as np
import pytest
import torch
from rig import Rig, pair, words

from warmturn.core.commands import DEVICE, Copy, Record, Revoke
from warmturn.core.layout import Layout
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.models.loading import resolve_device
from warmturn.store import copy_streams, gathering
from warmturn.store.device_pool import DevicePool
from warmturn.store.executor import CommandExecutor
from warmturn.store.extents import Extents
from warmturn.store.host import HostTier

pytestmark = pytest.mark.gpu

HERE = resolve_device("auto")
PAGE, PAGES = 4, 600


def pool_of(spec, gathers, page_tokens=PAGE, pages=PAGES):
    pool = DevicePool(Layout(spec, page_tokens), pages, 2, HERE)
    pool.gathers = gathers
    random = torch.Generator().manual_seed(0)
    for data in (pool._rows, pool._slots):
        data.copy_(torch.randint(64, data.shape, dtype=torch.uint8, generator=random))
    return pool


def copy_of(layout, kind, start, end, pages, first, last, to_device):
    nbytes = layout.object_bytes(kind, end - start)
    record = Record(b"key", b"", b"", kind, start, end, np.zeros(0, np.int32), nbytes)
    source, target = (1, DEVICE) if to_device else (DEVICE, 1)
    return Copy(record, source, target, pages, first, last)


def scattered_table(layout, kind, first, last, random, pages=PAGES):
    if kind is StateClass.RECURRENT:
        shape = (1, layout.state_pages)
    else:
        rows = layout.blocks(last) - first // layout.page_tokens
        shape = (rows, layout.full_columns if kind is StateClass.FULL else layout.window_columns)
    return random.permutation(pages)[: shape[0] * shape[1]].reshape(shape)


@pytest.fixture
def carry_out():
    """Do a copy between a pool and its host tier, and return the answer."""
    answers, executors = SimpleQueue(), {}

    def run(pool, host, copy):
        if host not in executors:
            executors[host] = CommandExecutor(pool, [host], answers.put)
        executors[host].execute([copy])
        return answers.get(timeout=60)

    yield run
    for executor in executors.values():
        executor.close()


@pytest.mark.parametrize("family", ["lara_mini", "gemma4", "kimi_linear"])
@pytest.mark.parametrize("narrow", [False, True])
def test_gathered_copies_move_the_same_bytes_as_copies_piece_by_piece(
    family, narrow, carry_out, monkeypatch
):
    spec = pair(family)[1].spec
    spec = spec.narrowed("int8", "int8") if narrow else spec
    random = np.random.default_rng(0)
    pools = [pool_of(spec, gathers) for gathers in (True, False)]
    layout = pools[0].layout
    hosts = [HostTier(2**20, HERE) for _ in pools]
    for kind in [kind for kind in StateClass if spec.of(kind)] * 3:
        monkeypatch.setattr(gathering, "STAGING_BYTES", int(random.choice([1, 9000, 2**25])))
        start, first, last, end = np.sort(random.choice(40, 4, replace=False)).tolist()
        saved = scattered_table(layout, kind, start, end, random)
        loaded = scattered_table(layout, kind, first, last, random)
        stored = []
        for pool, host in zip(pools, hosts, strict=True):
            offload = copy_of(layout, kind, start, end, saved, start, end, to_device=False)
            assert carry_out(pool, host, offload).fault is None
            stored.append(host.read(offload.record).joined().clone())
            # As if the tier had found no single gap for it.
            parts = stored[-1].tensor_split([7, len(stored[-1]) // 2])
            host._objects[b"key"] = (Extents(parts), host._objects[b"key"][1])
            load = copy_of(layout, kind, start, end, loaded, first, last, to_device=True)
            assert carry_out(pool, host, load).fault is None
            if kind is StateClass.RECURRENT:
                pool.restore_state(0, loaded)
                pool.save_state(1, saved)
                pool.restore_state(1, saved)
        assert torch.equal(*stored)
        assert torch.equal(pools[0]._slots, pools[1]._slots)
        if kind is StateClass.RECURRENT:  # the two leave other bytes in a snapshot's padding
            used = np.concatenate([saved.ravel(), loaded.ravel()])
            for pool in pools:
                pool._pages[:, used] = 0
        assert torch.equal(pools[0]._rows, pools[1]._rows)


def test_a_fragmented_object_crosses_the_link_in_transfers_of_the_staging_size(
    carry_out, monkeypatch
):
    parts = [
        Part(layer, name, StateClass.FULL, (1, 64), "bfloat16")
        for layer in range(8)
        for name in "kv"
    ]
    pool = pool_of(StateSpec(tuple(parts)), True, page_tokens=32, pages=64)
    host = HostTier(2**22, HERE)
    monkeypatch.setattr(gathering, "STAGING_BYTES", 2**20)
    sizes = []
    stream = type(copy_streams.copy_stream_for(HERE))
    real = stream.transfer
    monkeypatch.setattr(stream, "transfer", lambda s, a, b: sizes.append(len(a)) or real(s, a, b))
    table = scattered_table(pool.layout, StateClass.FULL, 0, 1024, np.random.default_rng(0), 64)
    for to_device in (False, True):
        copy = copy_of(pool.layout, StateClass.FULL, 0, 1024, table, 0, 1024, to_device)
        assert carry_out(pool, host, copy).fault is None
    assert sizes == [2**20] * 4


def test_a_load_that_is_revoked_during_its_transfer_leaves_the_pages_alone(monkeypatch):
    pool = pool_of(pair("lara_mini")[1].spec, True)
    host, answers = HostTier(2**20, HERE), SimpleQueue()
    executor = CommandExecutor(pool, [host], answers.put)
    table = scattered_table(pool.layout, StateClass.FULL, 0, 20, np.random.default_rng(0))
    load = copy_of(pool.layout, StateClass.FULL, 0, 20, table, 0, 20, to_device=True)
    host.write(load.record, torch.full((load.record.nbytes,), 200, dtype=torch.uint8))
    stream = type(executor._load_stream)
    monkeypatch.setattr(stream, "transfer", lambda *_: executor.execute([Revoke(load.id)]))
    before = pool._rows.clone()
    executor.execute([load])
    assert answers.get(timeout=60).fault is not None
    assert torch.equal(pool._rows, before)
    executor.close()


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_hit_through_gathered_copies_answers_as_if_cold(tier, tmp_path):
    rig = Rig(folder=tmp_path, host_cache=2**26, separate_host=True, patience=60, pack="none")
    rig.executor.pool.gathers = True
    first = rig.ask(words(70, 1))
    rig.push_down(rig.cache.config.tier_names.index(tier))
    rig.settle()
    second = rig.ask(first.history + words(9, 2))
    assert second.reuse.restored == {tier: len(first.history) - 1}
    rig.close()
