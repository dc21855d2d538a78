"""Engines that share LMCache's own server. Every answer is held against the oracle."""

import json
import logging
import os

import pytest
import tiny
import torch
from ranked import RankedRig
from rig import pair, state_of, words
from serving import save_model
from sharing import check_outage, shared
from stores import LMCache, eventually, free_port

import warmturn
from warmturn.core.commands import Fault
from warmturn.core.request import Cause
from warmturn.core.spec import StateClass
from warmturn.errors import ConfigError
from warmturn.store.remote.client import connect

RAW = {"pack": "auto"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It is at the address that vLLM's flag implies."""
    server = LMCache(tmp_path_factory.mktemp("lmcache"), port=5555)
    yield server
    server.close()


@pytest.fixture
def store(server):
    server.clear()
    return server


@pytest.mark.parametrize("family", ["llama", "gemma3", "lara_mini"])
def test_every_class_comes_back_byte_for_byte_and_only_from_the_server(family, store, join):
    first, second, third = (join(store.url, family, **RAW) for _ in range(3))
    prompt = shared(first, words(45, 1), new=1).prompt
    assert shared(second, [*prompt, 7], new=1).reuse.restored == {"remote": 45}
    before, after = state_of(first, 45), state_of(second, 45)
    assert all(torch.equal(before[key], after[key]) for key in before)
    kinds = {part.kind for part in pair(family)[1].spec.parts}
    assert all(second.ledger.moved[kind, "remote", "device"] for kind in kinds)
    store.clear()
    assert third.ask(prompt).cached == 0 and not third.ledger.faults


def test_vllms_keywords_give_a_hit_after_a_restart(store, tmp_path):
    hf_model = save_model(tmp_path).hf_model
    settings = {"dtype": "float32", "device_cache": "32MiB", "disk_cache": 0}
    settings |= {"kv_offloading_backend": "lmcache", "kv_offloading_size": 1}
    prompt, results = words(600, 1), []
    for _ in range(2):
        with warmturn.LLM(str(tmp_path), **settings) as llm:
            results.append(llm.complete(prompt, max_tokens=1, temperature=0, logprobs=0))
    best = tiny.oracle(hf_model, prompt)[-1].log_softmax(0).max(0)
    for result in results:
        [token] = result.choices[0].logprobs
        assert token.id == best.indices and abs(token.logprob - best.values) < 1e-4
    assert [result.usage.cache.restored for result in results] == [{}, {"remote": 599}]
    assert os.environ["LMCACHE_TRACK_USAGE"] == "false"


@pytest.mark.parametrize("kind", StateClass)
def test_a_damaged_object_is_a_counted_miss_and_is_written_again(kind, store, join):
    first, second, third = (join(store.url, **RAW) for _ in range(3))
    tier = first.executor.remote
    write, put = tier.write, tier.objects.client.put

    def put_flipped(key, value):
        put(key, value[:-1] + bytes([value[-1] ^ 1]))

    def write_one_class_flipped(record, data):
        tier.objects.client.put = put_flipped if record.kind is kind else put
        write(record, data)
        tier.objects.client.put = put

    tier.write = write_one_class_flipped
    prompt = shared(first, words(15, 1), new=1).prompt
    turn = shared(second, prompt, new=1)
    assert (turn.cached, turn.reuse.computed[Cause.DAMAGED]) == (0, 14)
    assert second.ledger.faults["remote", Fault.DAMAGED]
    assert third.ask(prompt).reuse.restored == {"remote": 14}


def test_an_eviction_between_the_search_and_the_load_is_a_miss(store, join):
    prompt, rig = shared(join(store.url, **RAW), words(40, 1)).prompt, join(store.url, **RAW)
    read = rig.executor.remote.read
    rig.executor.remote.read = lambda record: (store.clear(), read(record))[1]
    assert rig.ask(prompt).cached == 0 and rig.ledger.faults["remote", Fault.DAMAGED]


def test_the_servers_budget_evicts_and_no_chunk_stays_locked(store, join):
    first, second, third = (join(store.url, **RAW) for _ in range(3))
    prompt = shared(first, words(40, 1)).prompt
    assert shared(second, prompt).reuse.restored == {"remote": 39}
    client, size = connect(store.url, sized_keys=True), 2 << 20
    stored = [first.executor.remote.objects.first_pieces(record)[0] for record in first.written]
    with pytest.raises(OSError, match="no room"):
        client.put(f"huge/{8 * size}", b"1")
    filler = (f"{number}/{size}" for number in range(1000))

    def is_full():
        try:
            client.put(next(filler), b"1")
        except OSError:
            return True

    eventually(is_full)
    eventually(lambda: not is_full())  # it evicts once a second
    assert not any(client.present(stored))
    assert third.ask(prompt).cached == 0 and not third.ledger.faults
    client.close()


def test_a_paused_server_fails_no_request(store, join, monkeypatch):
    check_outage(store, join, "paused", monkeypatch, **RAW)


def test_a_server_that_is_not_there_yet_gets_advice_and_counts_as_a_miss(join, caplog, monkeypatch):
    monkeypatch.setattr("warmturn.store.remote.client.TIMEOUT", 0.1)
    with caplog.at_level(logging.WARNING):
        rig = join(f"lmcache://127.0.0.1:{free_port()}", **RAW)
    assert "`lmcache server " in caplog.text
    assert rig.ask(words(40, 1)).cached == 0 and rig.ledger.faults["remote", Fault.SLOW]


def test_a_killed_server_returns_with_a_disk_tier_that_gives_hits(store, join, monkeypatch):
    disk = store.folder / "disk"
    store.flags += ["--chunk-size", "48"]
    store.flags += ["--l2-adapter", json.dumps({"type": "fs_native", "base_path": str(disk)})]
    check_outage(store, join, "killed", monkeypatch, **RAW)
    prompt = shared(join(store.url, **RAW), words(50, 7)).prompt

    def hits_from_disk():
        store.clear()
        return join(store.url, **RAW).ask(prompt).reuse.restored == {"remote": 49}

    eventually(hits_from_disk, seconds=20)
    store.clear()
    for file in disk.iterdir():
        file.write_bytes(b"\xff" * file.stat().st_size)
    rig = join(store.url, **RAW)
    assert rig.ask(prompt).cached == 0 and rig.ledger.faults["remote", Fault.DAMAGED]


def test_a_server_with_its_default_flags_is_refused_before_any_model_is_read(tmp_path):
    server = LMCache(tmp_path, flags=())
    try:
        with pytest.raises(ConfigError, match="start it with --supported-transfer-mode auto"):
            warmturn.LLM("unread", kv_offloading_backend="lmcache", remote_cache=server.url)
    finally:
        server.close()


def test_each_rank_stores_its_own_part(store):
    with RankedRig("lara_mini", remote_cache=store.url, tensor_parallel_size=2, **RAW) as rig:
        prompt = rig.ask(words(60, 1), new=1).prompt
        rig.restart()
        assert rig.ask([*prompt, 5], new=1).reuse.restored == {"remote": 60}
