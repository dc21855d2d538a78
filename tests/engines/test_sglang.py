"""The plug-ins inside SGLang's own cache, chosen by the flags that users give."""

import json
import random
from types import SimpleNamespace

import pytest
import torch
from chats import ASSISTANT, SYSTEM, USER, asking, forking, message, skewed
from sglang_rig import GRID, Rig

from warmturn.errors import ConfigError
from warmturn.integrations import host
from warmturn.request import Cause
from warmturn.spec import StateClass

THREE = ("full", "window", "recurrent")
HYBRIDS = [THREE, ("full", "recurrent"), ("full", "window")]
CHAT = [message(SYSTEM, 300, 0), message(USER, 100, 1), message(ASSISTANT, 60, 2)]
CHAT.append(message(USER, 700, 3))


@pytest.mark.parametrize("classes", HYBRIDS)
@pytest.mark.parametrize("kept", [1, 3])
def test_a_first_fork_at_a_message_hits_to_within_a_block(model, classes, kept):
    shared, hits = sum(map(len, CHAT[:kept])) + 2, []
    for plugin in (False, True):
        rig = Rig(model, classes, plugin=plugin)
        rig.ask(asking(*CHAT))
        hits.append(rig.ask(asking(*CHAT[:kept], message(USER, 50, 9))))
    assert shared - GRID < hits[1] <= shared
    assert hits[0] == 0 or "recurrent" not in classes


@pytest.mark.parametrize("classes", [*HYBRIDS, ("full",)])
def test_random_forks_aborts_and_evictions_keep_the_tree_sane(model, classes):
    rig, rng, running = Rig(model, classes, tokens=6000, states=16), random.Random(0), []
    for prompt in forking(1, 200):
        running.append(rig.steps(prompt, abort_after=rng.choice([None] * 8 + [1, 2])))
        while len(running) > rng.randrange(2):
            if next(steps := rng.choice(running), None) is None:
                running.remove(steps)
        rig.tree.sanity_check()
    list(running and running[0])
    assert not rig.tree.full_protected_size() and not rig.tree._turns
    assert rig.tree.ledger.restored["device"] > 20_000


@pytest.mark.parametrize("short_of", ["tokens", "states"])
def test_sessions_that_return_outlast_prompts_that_do_not(model, short_of):
    rates = []
    for plugin in (False, True):
        sizes = {"tokens": 4000} if short_of == "tokens" else {"states": 12, "tokens": 200_000}
        rig = Rig(model, ("full", "recurrent"), plugin=plugin, **sizes)
        hits = [(returns, rig.ask(prompt)) for returns, prompt in skewed(40)]
        rates.append(sum(hit > 300 for returns, hit in hits[240:] if returns) / 80)
    assert rates[0] < 0.2 and rates[1] > 0.8


def test_the_ledger_accounts_for_every_token(model):
    rig = Rig(model, THREE)
    prompts = [asking(*CHAT), asking(*CHAT[:3], CHAT[3][:150], message(USER, 80, 9))]
    hits = sum(map(rig.ask, prompts))
    ledger = rig.tree.ledger
    assert ledger.restored["device"] == hits > 0 and ledger.computed[Cause.NO_SNAPSHOT]
    assert hits + ledger.computed.total() == sum(map(len, prompts))


def with_storage(model, options):
    """HiCache's real controller and host pools. Its copies to and from a device need a GPU."""
    where = {"module_path": "warmturn.integrations.sglang", "class_name": "Storage"}
    config = json.dumps({"backend_name": "warmturn", "namespace": "test", **where, **options})
    flags = {"hicache_storage_backend": "dynamic", "hicache_storage_backend_extra_config": config}
    flags |= {"enable_hierarchical_cache": True, "hicache_mem_layout": "page_first"}
    return Rig(
        model, THREE, tokens=2000, states=16, hicache_ratio=2.0, **flags
    ).tree.cache_controller


def test_every_class_comes_back_after_a_restart(model, tier):
    from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

    name, options = tier
    keys, operation = [f"{n:064x}" for n in range(9)], SimpleNamespace(is_terminated=lambda: False)
    owned = {PoolName.KV: keys, PoolName.SWA: keys[3:6], PoolName.MAMBA: keys[5:6]}
    pages = {}
    for restarted in (False, True):
        controller = with_storage(model, options)
        storage, trailing = controller.storage_backend, PoolHitPolicy.TRAILING_PAGES
        pools = storage.registered_pools | {PoolName.KV: storage.mem_pool_host}
        for pool in pools.values():
            pool.pin_memory = False
        places = {pool: torch.arange(len(own)) + 3 * restarted for pool, own in owned.items()}
        extras = [
            PoolTransfer(pool, places[pool], keys=owned[pool], hit_policy=trailing)
            for pool in (PoolName.SWA, PoolName.MAMBA)
        ]
        assert storage.batch_exists_v2(keys, extras).kv_hit_pages == 6 * restarted
        if restarted:
            assert storage.batch_exists([*keys, "other"]) == 9
            assert controller.page_get_func(operation, keys, places[PoolName.KV]) == 9
            assert all(all(done) for done in storage.batch_get_v2(extras).values())
        for pool, indices in places.items():
            for number, index in enumerate(indices.tolist()):
                if not restarted:
                    page = pages[pool, number] = pools[pool].get_dummy_flat_data_page()
                    page.view(torch.uint8).random_(256)
                    pools[pool].set_from_flat_data_page(index, page)
                found = pools[pool].get_data_page(index, flat=True)
                assert torch.equal(found.view(torch.uint8), pages[pool, number].view(torch.uint8))
        if not restarted:
            assert controller.page_set_func(keys, places[PoolName.KV])
            assert all(all(done) for done in storage.batch_set_v2(extras).values())
        way = (name, "host") if restarted else ("host", name)
        assert all(storage.shelf.ledger.moved[kind, *way] for kind in StateClass)
        controller.detach_storage_backend()


def test_another_version_interface_or_policy_is_refused(model, monkeypatch):
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    with pytest.raises(ConfigError, match="--radix-eviction-policy"):
        Rig(model, THREE, radix_eviction_policy="lfu")
    monkeypatch.delattr(UnifiedRadixCache, "_evict_device_next_node")
    with pytest.raises(ConfigError, match="has no _evict_device_next_node"):
        Rig(model, THREE)
    monkeypatch.setattr(host, "version", lambda name: "1.1.0")
    with pytest.raises(ConfigError, match=r"tested with sglang 1\.0\.1, not 1\.1\.0"):
        Rig(model, THREE)
