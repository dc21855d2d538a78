"""The plug-ins inside vLLM's own scheduler and connector, chosen as users choose them."""

import random
from urllib.request import ProxyHandler, build_opener

import pytest
from chats import ASSISTANT, SYSTEM, USER, asking, forking, message, skewed
from stores import free_port
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm_rig import BLOCK, PLUGIN, Rig

from warmturn.errors import ConfigError
from warmturn.integrations import host
from warmturn.request import Cause
from warmturn.spec import StateClass

THREE = ("full", "window", "recurrent")
HYBRIDS = [THREE, ("full", "recurrent"), ("full", "window")]
POLICY = {"eviction_policy": "CachePolicy", "cache_policy_module_path": PLUGIN}
CHAT = [message(SYSTEM, 300, 0), message(USER, 200, 1), message(ASSISTANT, 150, 2)]
CHAT.append(message(USER, 180, 3))


def tiered(options, chunks=1000):
    tier = {"type": "SecondaryTier", "module_path": PLUGIN, **options}
    spec = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}
    return {"cpu_bytes_to_use": chunks * 4096, **spec, **POLICY}


@pytest.mark.parametrize("classes", HYBRIDS)
@pytest.mark.parametrize("kept", [1, 3])
def test_a_first_fork_at_a_message_hits_to_within_a_block(model, classes, kept):
    shared, hits = sum(map(len, CHAT[:kept])) + 2, []
    for plugin in (False, True):
        rig = Rig(model, classes, plugin=plugin)
        rig.ask(asking(*CHAT))
        hits.append(rig.ask(asking(*CHAT[:kept], message(USER, 50, 9))))
    assert hits[0] == 0 and shared - BLOCK < hits[1] <= shared


@pytest.mark.parametrize("classes", [*HYBRIDS, ("full",)])
@pytest.mark.parametrize("setting", ["plain", "overlap", "offload", "partial", "dense"])
def test_random_forks_aborts_and_evictions_keep_every_block_right(model, classes, setting):
    options = {
        "overlap": {"overlap": True},
        "offload": {"offload": {"cpu_bytes_to_use": 400 * 4096, **POLICY}},
        "partial": {"prefix_match_unit": 4} if classes == HYBRIDS[1] else {},
        "dense": {"prefix_cache_retention_interval": None},
    }
    blocks = 200 if len(classes) > 1 else 80
    rig, rng = Rig(model, classes, blocks=blocks, **options.get(setting, {})), random.Random(0)
    assert isinstance(rig.scheduler, AsyncScheduler) == (setting == "overlap")
    for prompt in forking(1, 80):
        rig.send(prompt, rng.choice([1, 5, 40]))
        while len(rig.live) > rng.randrange(4):
            rig.step()
            if rig.live and rng.random() < 0.02:
                rig.abort(rng.choice(list(rig.live.values())))
        rig.check()
    rig.settle()
    rig.check()
    assert rig.pool.get_num_free_blocks() == blocks - 1 and not rig.scheduler._turns
    ledger = rig.scheduler.ledger
    assert ledger.restored["device"] > 10_000
    assert ledger.restored["host"] if setting == "offload" else ledger.computed[Cause.EVICTED]
    rig.close()


@pytest.mark.parametrize("where", ["device", "cpu"])
def test_sessions_that_return_outlast_prompts_that_do_not(model, where):
    rates = []
    for plugin in (False, True):
        offload = {"cpu_bytes_to_use": 250 * 4096, **(POLICY if plugin else {})}
        sizes = {"blocks": 250} if where == "device" else {"blocks": 60, "offload": offload}
        rig = Rig(model, ("full", "recurrent"), plugin=plugin and where == "device", **sizes)
        hits = [(returns, rig.ask(prompt)) for returns, prompt in skewed(40)]
        rates.append(sum(hit > 300 for returns, hit in hits[240:] if returns) / 80)
        rig.close()
    assert rates[0] < 0.2 and rates[1] > 0.8


def test_a_long_history_keeps_few_snapshots(model):
    rig, chat = Rig(model, ("full", "recurrent"), blocks=330), []
    for turn in range(60):
        chat.append(message(USER, 70, turn))
        assert rig.ask(asking(*chat)) >= 73 * turn - BLOCK
    assert len(asking(*chat)) // BLOCK + 60 > 330  # so one for each turn would not have fitted
    for kept in (58, 50, 30):
        rewound = 73 * (60 - kept)
        assert rig.ask(asking(*chat[:kept], message(USER, 5, -kept))) >= 73 * kept - rewound


def test_the_ledger_accounts_for_every_token_and_is_served(model, monkeypatch):
    monkeypatch.setenv("WARMTURN_METRICS_PORT", str(port := free_port()))
    rig = Rig(model, THREE)
    prompts = [asking(*CHAT), asking(*CHAT[:3], CHAT[3][:100], message(USER, 80, 9))]
    hits = sum(map(rig.ask, prompts))
    ledger = rig.scheduler.ledger
    assert ledger.restored["device"] == hits and ledger.computed[Cause.NO_SNAPSHOT]
    assert hits + ledger.computed.total() == sum(map(len, prompts))
    page = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert f'warmturn_restored_tokens_total{{tier="device"}} {hits}.0' in page
    rig.close()


def test_every_class_comes_back_after_a_restart(model, tier):
    name, options = tier
    prompt = asking(*CHAT)
    for number in range(2):
        rig = Rig(model, THREE, offload=tiered(options))
        assert rig.ask(prompt) == number * (len(prompt) - 1) // BLOCK * BLOCK
        [plugin] = rig.offloader.secondary_tiers
        rig.close()
        way = (name, "host") if number else ("host", name)
        assert all(plugin.shelf.ledger.moved[kind, *way] for kind in StateClass)
    other = Rig(model, THREE, offload=tiered(options | {"namespace": "other"}))
    assert other.ask(prompt) == 0
    other.close()


def test_a_damaged_value_is_a_counted_miss(model, tmp_path):
    offload = tiered({"cache_dir": str(tmp_path)})
    (rig := Rig(model, THREE, offload=offload)).ask(asking(*CHAT))
    rig.close()
    for path in tmp_path.rglob("*.state"):
        path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    rig = Rig(model, THREE, offload=offload)
    assert rig.ask(asking(*CHAT)) == 0
    assert rig.offloader.secondary_tiers[0].shelf.ledger.faults["disk", "damaged"]
    rig.close()


def test_another_version_interface_or_option_is_refused(model, monkeypatch):
    with pytest.raises(ConfigError, match="--enable-prefix-caching"):
        Rig(model, ("full",), enable_prefix_caching=False)
    with pytest.raises(ConfigError, match="disc is not one of"):
        Rig(model, THREE, offload=tiered({"disc": 1}))
    monkeypatch.setattr(Scheduler, "_free_blocks", lambda self, request, delay: None)
    with pytest.raises(ConfigError, match=r"_free_blocks takes \(request delay\)"):
        Rig(model, THREE)
    monkeypatch.setattr(host, "version", lambda name: "0.36.0")
    with pytest.raises(ConfigError, match=r"tested with vllm 0\.35\.0, not 0\.36\.0"):
        host.require_version("vllm")
