"""Measuring free memory, and the budgets that published models then get."""

import random
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from rig import pair

from warmturn.core.layout import Layout
from warmturn.models import read_spec
from warmturn.models.config import read_config
from warmturn.runner import free_memory
from warmturn.scheduler.budget import budget_for, divide
from warmturn.scheduler.default_budget import gpu_budget, shared_memory_budget

GIB = 2**30
CONFIGS = Path(__file__).parents[3] / "shared" / "configs"
# What the system, Python and torch take besides the weights.
OTHER_USE = 2 * GIB


def published(name):
    """A model's layout, its context, and the bytes of its text weights in 16 bits."""
    path = CONFIGS / f"{name}_config.json"
    if not path.exists():
        pytest.skip("the published configs are not beside this clone")
    config = read_config(path)
    with torch.device("meta"):
        weights = 2 * config.hf_class(config.text).num_parameters()
    return Layout(read_spec(str(path))), config.context_length, weights


@pytest.mark.parametrize(
    ("name", "machine_gib", "least_context"),
    [
        ("Qwen--Qwen3-8B", 32, 40_960),
        ("Qwen--Qwen3-8B", 24, 30_000),
        ("Qwen--Qwen3.5-27B", 96, 262_144),
        ("Qwen--Qwen3.5-27B", 64, 90_000),
        ("Qwen--Qwen3.5-35B-A3B", 96, 262_144),
        ("meta-llama--Meta-Llama-3.1-8B", 32, 80_000),
        ("openai--gpt-oss-20b", 48, 131_072),
    ],
)
def test_published_models_get_a_context_for_an_agent(name, machine_gib, least_context):
    layout, context, weights = published(name)
    free = machine_gib * GIB - OTHER_USE - weights
    budget = shared_memory_budget(free, budget_for(layout, 32, 512, context))
    assert divide(layout, budget, 32, 512, context).context >= least_context
    assert budget < 0.75 * free


@pytest.mark.parametrize(("name", "gpu_gib"), [("Qwen--Qwen3-8B", 32), ("Qwen--Qwen3.5-27B", 80)])
def test_published_models_get_their_whole_context_on_a_gpu(name, gpu_gib):
    layout, context, weights = published(name)
    free = gpu_gib * GIB - weights
    budget = gpu_budget(free, gpu_gib * GIB, 2 * GIB, layout.state_bytes)
    assert divide(layout, budget, 32, 4096, context).context == context
    assert budget <= free - 3 * GIB


@pytest.mark.parametrize("family", ["llama", "lara_mini", "gemma4"])
def test_the_budget_for_a_context_holds_it_with_little_to_spare(family):
    layout, rng = Layout(pair(family)[1].spec), random.Random(0)
    for _ in range(200):
        running, chunk, context = rng.randint(1, 64), rng.randint(1, 512), 2 ** rng.randint(1, 17)
        budget = budget_for(layout, running, chunk, context)
        held = divide(layout, budget, running, chunk, 10**9).context
        assert context <= held <= context + (layout.state_pages + 1) * layout.page_tokens


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with 64 GiB available, whose /proc and cgroup files the test writes."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: [psutil.RLIM_INFINITY] * 2)
    monkeypatch.setattr(free_memory, "_THIS_PROCESS", tmp_path / "proc")
    return tmp_path


def test_without_cgroups_the_machines_memory_is_free(machine):
    assert free_memory.free_host_memory() == 64 * GIB


@pytest.mark.parametrize("limit", ["memory.max", "memory.high"])
@pytest.mark.parametrize("limited", ["", "slice/", "slice/unit/"])
def test_a_v2_limit_at_any_level_less_its_use_but_for_cached_files(machine, limit, limited):
    files = {
        "proc/cgroup": "0::/slice/unit",
        "proc/mountinfo": f"30 20 0:26 / {machine}/the\\040groups rw shared:4 - cgroup2 cgroup2 rw",
        "the groups/slice/unit/memory.max": "max",
        f"the groups/{limited}{limit}": 32 * GIB,
        f"the groups/{limited}memory.current": 31 * GIB,
        f"the groups/{limited}memory.stat": f"active_file {10 * GIB}\ninactive_file {5 * GIB}",
    }
    write_files(machine, files)
    assert free_memory.free_host_memory() == 16 * GIB


@pytest.mark.parametrize(("root", "folder"), [("/", "docker/abc/"), ("/docker/abc", "")])
@pytest.mark.parametrize(("own", "inherited"), [(32 * GIB, 32 * GIB), (2**63 - 4096, 32 * GIB)])
def test_a_v1_limit_seen_from_the_host_or_a_container(machine, root, folder, own, inherited):
    mounts = [
        f"37 36 0:33 / {machine}/cpu rw - cgroup cgroup rw,cpu",
        f"40 36 0:36 {root} {machine}/memory rw - cgroup cgroup rw,memory",
        f"46 36 0:42 / {machine}/unified rw - cgroup2 cgroup2 rw",
    ]
    stat = [f"hierarchical_memory_limit {inherited}", f"total_inactive_file {15 * GIB}"]
    files = {
        "proc/cgroup": "4:memory:/docker/abc\n1:cpu:/\n0::/",
        "proc/mountinfo": "\n".join(mounts),
        f"memory/{folder}memory.limit_in_bytes": own,
        f"memory/{folder}memory.usage_in_bytes": 31 * GIB,
        f"memory/{folder}memory.stat": "\n".join(stat),
    }
    write_files(machine, files)
    assert free_memory.free_host_memory() == 16 * GIB


def test_a_limit_on_address_space_less_what_is_mapped(machine, monkeypatch):
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: [8 * GIB] * 2)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(vms=3 * GIB))
    assert free_memory.free_host_memory() == 5 * GIB


def test_blocks_that_torch_keeps_after_loading_count_as_free(machine, monkeypatch):
    kept = [10 * GIB]
    for module in (torch.accelerator, torch.mps):
        monkeypatch.setattr(module, "empty_cache", kept.clear)
    monkeypatch.setattr(
        torch.accelerator, "get_memory_info", lambda _: (70 * GIB - sum(kept), 80 * GIB)
    )
    assert free_memory.gpu_memory(torch.device("cuda")) == (70 * GIB, 80 * GIB)
    kept.append(10 * GIB)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 48 * GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 8 * GIB + sum(kept))
    assert free_memory.free_mps_memory() == 40 * GIB
