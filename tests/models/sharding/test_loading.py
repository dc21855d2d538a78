"""What ranks check before they load a model, and the drafters and options that load with it."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from drafting import save_with_head
from links import EagerStream, LateLink
from serving import save_model
from sharded import Sharded, gap, load_alone

from warmturn.core.step import DraftRoom
from warmturn.errors import ConfigError, ModelError
from warmturn.models import fingerprint, offload
from warmturn.models.config import parse_config
from warmturn.models.footprint import Footprint
from warmturn.models.loading import UnreadModel
from warmturn.models.sharding.sizes import require_tensor_parallel_size, tensor_parallel_sizes
from warmturn.ops.ranks import Group, Ranks
from warmturn.plan.architecture import read_architecture
from warmturn.runner import fit
from warmturn.settings import Settings

slow = pytest.mark.slow
GIB = 1 << 30


def raw_config(family, **overrides):
    return json.loads(tiny.config(family, **overrides).to_json_string(use_diff=False))


@pytest.mark.parametrize(
    ("family", "overrides", "size", "message"),
    [
        ("llama", {}, 3, "4 attention heads cannot be divided among 3 ranks: give 1, 2 or 4"),
        ("qwen3", {"num_attention_heads": 6, "num_key_value_heads": 3}, 2, "3 KV.*1, 3 or 6$"),
        ("falcon_h1", {}, 4, "6 heads in a recurrent layer.*give 1 or 2$"),
        ("nemotron_h", {"mamba_num_heads": 12, "n_groups": 3}, 2, "3 Mamba groups.*give 1$"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(family, overrides, size, message):
    config = parse_config(raw_config(family, **overrides), "config.json")
    with pytest.raises(ConfigError, match=message):
        require_tensor_parallel_size(config, size)


def test_the_refusal_needs_no_weights(tmp_path):
    tiny.save("llama", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"not weights")
    three = Group(size=3)
    with pytest.raises(ConfigError, match="give 1, 2 or 4"):
        UnreadModel(tmp_path, ranks=Ranks(three, tensor=three))


@pytest.mark.parametrize("family", tiny.families(["qwen3_5"]))
def test_every_size_that_the_planner_offers_works(family):
    raw = raw_config(family)
    offered = read_architecture(raw, allow_unread=True).rank_counts()
    assert set(offered) <= set(tensor_parallel_sizes(parse_config(raw, "config.json")))


def test_each_file_is_hashed_once_and_all_decide_the_fingerprint(tmp_path, monkeypatch):
    model = tiny.build("llama")
    model.save_pretrained(tmp_path, max_shard_size="150KB")
    hashed = []
    file_digest = fingerprint.file_digest

    def noted(file, *others):
        hashed.append(file)
        return file_digest(file, *others)

    monkeypatch.setattr(fingerprint, "file_digest", noted)
    sharded = Sharded(tmp_path, 2)
    files = sorted(tmp_path.glob("*.safetensors"))
    assert sorted(hashed) == files and len(files) > 2
    cpu = torch.device("cpu")
    alone = fingerprint.hash_files(files, None, Group(), cpu)
    shared = sharded.on_all(lambda each: fingerprint.hash_files(files, None, each.ranks.world, cpu))
    assert shared == [alone, alone]


@pytest.mark.parametrize(
    ("device", "settings", "refusal"),
    [
        ("cuda", {}, "60 GiB of memory on cuda.*--tensor-parallel-size 4"),
        ("cuda", {"tensor_parallel_size": 2}, "30 GiB of memory on cuda"),
        ("cuda", {"tensor_parallel_size": 4}, None),
        ("cuda", {"layer_split": 4}, "60 GiB of memory on cuda"),
        ("cuda", {"tensor_parallel_size": 2, "weight_offload_size": 10 * GIB}, None),
        ("cuda", {"layer_split": 2, "weight_offload_size": 40 * GIB}, "80 GiB of pinned"),
        ("cpu", {"tensor_parallel_size": 4}, None),
        ("cpu", {"layer_split": 2}, "120 GiB of memory"),
    ],
)
def test_the_fit_check_counts_what_each_memory_holds(monkeypatch, device, settings, refusal):
    monkeypatch.setattr(fit, "resolve_device", lambda name: torch.device(device))
    monkeypatch.setattr(fit, "gpu_memory", lambda device: (21 * GIB, 24 * GIB))
    monkeypatch.setattr(fit, "free_host_memory", lambda: 64 * GIB)
    monkeypatch.setattr(fit, "host_room_for_weights", lambda are_mapped: 64 * GIB)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    total = dict.fromkeys((None, "int8", "int4"), 60 * GIB)
    footprint = Footprint("big", total, None, is_quantised=True)
    if refusal:
        with pytest.raises(ModelError, match=refusal):
            fit.require_fit(footprint, Settings(disk_cache=0, **settings))
    else:
        fit.require_fit(footprint, Settings(disk_cache=0, **settings))


def test_ranks_on_a_cpu_share_its_memory(tmp_path, monkeypatch):
    tiny.save("llama", tmp_path)
    room = int(0.75 * load_alone(tmp_path).weight_bytes)
    monkeypatch.setattr(fit, "host_room_for_weights", lambda are_mapped: room)
    with pytest.raises(ModelError, match="does not fit"):
        Sharded(tmp_path, 2)


def assert_same_drafts(folder, drive, tokens, size, **settings):
    def drafts(model):
        driver = drive(model)
        place = driver.open(len(tokens) + 8)
        logits = driver.run(driver.span(tokens, 0, 40, *place))
        room = DraftRoom(driver.span(tokens, 40, 41, *place), 4, None)
        return logits, model.draft([room], driver.memory)

    alone = load_alone(folder, **settings)
    expected_logits, expected = drafts(alone)
    assert len(np.unique(expected)) > 1
    sharded = Sharded(folder, size, **settings)
    for logits, drafted in sharded.on_all(drafts):
        assert gap(logits, expected_logits) < 1e-4
        assert drafted == expected
    return sharded.models[0].drafter.weight_bytes / alone.drafter.weight_bytes


def test_a_prediction_head_is_sharded_and_drafts_as_one_rank_does(tmp_path, drive, tokens):
    save_with_head(tmp_path)
    assert assert_same_drafts(tmp_path, drive, tokens, 2, speculate="mtp") < 0.7


@slow
@pytest.mark.parametrize(("heads", "fraction"), [(4, 0.5), (3, 1)], ids=["sharded", "whole"])
def test_a_draft_model_drafts_as_one_rank_does(tmp_path, drive, tokens, heads, fraction):
    save_model(tmp_path / "target", "llama")
    save_model(tmp_path / "draft", "qwen3", num_attention_heads=heads, num_key_value_heads=heads)
    held = assert_same_drafts(tmp_path / "target", drive, tokens, 2, draft_model=tmp_path / "draft")
    assert held == pytest.approx(fraction, abs=0.05)


@slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    "settings",
    [{"cpu_experts": True}, {"weight_offload": "prefetch", "weight_offload_size": 1}],
    ids=["cpu experts", "offload"],
)
def test_weights_may_be_off_the_device(tmp_path, drive, tokens, monkeypatch, settings):
    monkeypatch.setattr(offload, "open_link", lambda device: LateLink(EagerStream()))
    monkeypatch.setattr(offload, "require_offloading_device", lambda device: None)
    hf_model = tiny.save("mixtral", tmp_path, num_hidden_layers=4)
    sharded = Sharded(tmp_path, 2, kernels="torch", **settings)
    assert gap(sharded.logits(drive, tokens), tiny.oracle(hf_model, tokens)) < 1e-4
