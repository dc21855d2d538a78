"""Whole models with weights in host memory. Without a GPU, its streams are simulated."""

import shutil
from functools import cache

import pytest
import tiny
import torch
from drafting import save_with_head
from links import EagerStream, LateLink
from rig import Rig, words

import warmturn
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.errors import ConfigError, ModelError
from warmturn.models import offload
from warmturn.models.footprint import Footprint
from warmturn.ops import backend as backends
from warmturn.ops import select
from warmturn.ops.native import library
from warmturn.runner import fit
from warmturn.runner.loading import load
from warmturn.settings import Settings

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
GIB = 1 << 30
# Prefetching saves nothing unless there are more layers than buffers.
DEEP = {"num_hidden_layers": 6}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        is_shallow = tiny.config(family).num_hidden_layers < 3
        return folder, tiny.save(family, folder, **DEEP if is_shallow else {})

    return save


@pytest.fixture
def link(monkeypatch):
    """Make the CPU stand in for a GPU, with the back end that a GPU gets."""
    link = LateLink(EagerStream())
    monkeypatch.setattr(offload, "open_link", lambda device: link)
    monkeypatch.setattr(offload, "require_offloading_device", lambda device: None)
    monkeypatch.setattr(select, "_new_backend", lambda *_: backends.Backend())
    return link


def model_of(folder, **settings):
    defaults = {"device": "cpu", "dtype": "float32", "disk_cache": 0}
    return load(folder, Settings(**defaults | settings))


def assert_unchanged(folder, drive, tokens, mode, size=10_000, **settings):
    resident = model_of(folder, **settings)
    model = model_of(folder, weight_offload=mode, weight_offload_size=size, **settings)
    assert drive(model).logits(tokens).equal(drive(resident).logits(tokens))
    assert model.fingerprint == resident.fingerprint
    assert model.weight_bytes == resident.weight_bytes
    return model


@pytest.mark.parametrize("family", tiny.families(quick=["lara_mini"]))
def test_prefetched_logits_are_those_of_a_resident_model(saved, link, drive, tokens, family):
    model = assert_unchanged(saved(family)[0], drive, tokens, "prefetch")
    assert link.copied.count(0) >= 4  # `logits` makes four passes
    assert not model.backend.may_capture


@pytest.mark.parametrize(
    ("family", "mode", "dtype"),
    [
        ("llama", "prefetch", "bfloat16"),
        pytest.param("lara_mini", "uva", "float32", marks=pytest.mark.slow),
    ],
)
def test_weights_that_are_quantised_at_load_are_offloaded(
    saved, link, drive, tokens, family, mode, dtype
):
    folder, _ = saved(family)
    model = assert_unchanged(folder, drive, tokens, mode, 2000, quantization="int4", dtype=dtype)
    assert model.backend.may_capture == (mode == "uva") == (not link.copied)
    for block in link.blocks:
        block.zero_()
    resident = model_of(folder, quantization="int4", dtype=dtype)
    assert not drive(model).logits(tokens).equal(drive(resident).logits(tokens))


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.slow
def test_a_shared_expert_of_no_width_is_not_offloaded(tmp_path, link, drive, tokens):
    tiny.save("glm4_moe", tmp_path, n_shared_experts=0, **DEEP)
    assert_unchanged(tmp_path, drive, tokens, "prefetch")
    assert link.copied


def test_a_model_that_does_not_wait_for_its_copies_is_wrong(saved, link, drive, tokens):
    link.compute.ignores_waits = True
    model = model_of(saved("llama")[0], weight_offload_size=1)
    assert drive(model).logits(tokens).isnan().all()


@pytest.mark.parametrize("mode", ["uva", "prefetch"])
@pytest.mark.parametrize("size", [1, 400_000])
def test_the_size_is_saved_and_those_weights_never_reach_the_device(
    saved, link, monkeypatch, mode, size
):
    put_on_device = []
    read = backends.Backend._read

    def noted(*arguments):
        put_on_device.append(read(*arguments))
        return put_on_device[-1]

    monkeypatch.setattr(backends.Backend, "_read", noted)
    folder, _ = saved("llama")
    model_of(folder)
    whole = sum(matrix.nbytes for matrix in put_on_device)
    put_on_device.clear()
    model_of(folder, weight_offload=mode, weight_offload_size=size)
    saving = whole - sum(tensor.nbytes for tensor in put_on_device + link.buffers)
    assert size <= saving < size + max(map(len, link.blocks))


@pytest.mark.parametrize(("family", "buffers"), [("llama", 2), ("lara_mini", 0)])
def test_auto_reads_experts_in_place_and_prefetches_dense_layers(saved, link, family, buffers):
    model = model_of(saved(family)[0], weight_offload_size=1)
    assert len(link.buffers) == buffers
    if family == "lara_mini":
        (block,) = link.blocks
        experts = saved(family)[1].model.layers[0].mlp.experts
        first = experts.gate_up_proj[0].detach()
        assert block[: first.nbytes].view(torch.float32).equal(first.flatten())
    else:
        layers = model.network.model.layers
        is_offloaded = [isinstance(layer.mlp.up_proj, offload.Prefetched) for layer in layers]
        assert is_offloaded == [False, True] * 3


def test_a_pass_that_fails_in_any_layer_does_not_spoil_the_next(saved, link, drive, tokens):
    folder, _ = saved("llama")
    expected = drive(model_of(folder)).logits(tokens)
    model = model_of(folder, weight_offload_size=200_000)
    for layer in model.network.model.layers:
        hook = layer.mlp.register_forward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            drive(model).logits(tokens)
        hook.remove()
        assert drive(model).logits(tokens).equal(expected)


@pytest.mark.parametrize("drafter", ["mtp", pytest.param("model", marks=pytest.mark.slow)])
def test_speculation_and_hits_run_on_prefetched_weights(
    saved, link, monkeypatch, tmp_path, drafter
):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    save_with_head(tmp_path)
    drafting = {"speculate": "mtp"} if drafter == "mtp" else {"draft_model": saved("llama")[0]}
    model = model_of(tmp_path, weight_offload="prefetch", weight_offload_size=1, **drafting)
    rig = Rig("qwen3_5", model=model, draft_tokens=3)  # which checks every logit
    first = rig.ask(words(20, 1), new=5, temperature=0)
    second = rig.ask(first.history + words(3, 2), new=2, temperature=0)
    assert second.cached == len(first.history) - 1
    assert rig.ledger.speculation.drafted and link.copied and len(link.buffers) == 2


@needs_compiler
@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("nemotron_h", marks=pytest.mark.slow)])
def test_experts_run_on_the_native_kernels_beside_torch(saved, drive, tokens, family):
    folder, hf_model = saved(family)
    resident = model_of(folder, kernels="torch")
    model = model_of(folder, kernels="torch", cpu_experts=True)
    logits = drive(model).logits(tokens)
    torch.testing.assert_close(logits, tiny.oracle(hf_model, tokens), atol=1e-4, rtol=0)
    assert not logits.equal(drive(resident).logits(tokens))  # which is why the fingerprints differ
    assert model.fingerprint != resident.fingerprint
    assert model.weight_bytes == resident.weight_bytes


@needs_compiler
def test_cpu_experts_change_nothing_if_the_whole_model_is_on_those_kernels(saved):
    folder, _ = saved("lara_mini")
    assert model_of(folder, cpu_experts=True).fingerprint == model_of(folder).fingerprint


@needs_compiler
@pytest.mark.slow
def test_the_rest_of_a_model_with_cpu_experts_can_be_prefetched(saved, link, drive, tokens):
    assert_unchanged(saved("lara_mini")[0], drive, tokens, "auto", cpu_experts=True)
    assert link.copied


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"weight_offload": "uva"}, "needs a weight_offload_size"),
        ({"weight_offload": "disk", "weight_offload_size": "1GiB"}, "one of auto, uva, prefetch"),
        ({"weight_offload_size": -1}, "at least 0"),
        ({"weight_offload_size": "1GiB"}, "needs a CUDA device, and the device is cpu"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_model_is_looked_for(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        warmturn.LLM("/no/such/folder", device="cpu", **settings)


def test_what_the_model_or_the_machine_cannot_do_is_refused(saved, link, monkeypatch):
    for mode in ("uva", "prefetch"):
        with pytest.raises(ConfigError, match=f"{mode} can save at most"):
            model_of(saved("llama")[0], weight_offload=mode, weight_offload_size=GIB)
    with pytest.raises(ConfigError, match="has no experts"):
        model_of(saved("llama")[0], cpu_experts=True)
    monkeypatch.setattr(library, "load", lambda: None)
    with pytest.raises(ConfigError, match="C compiler"):
        model_of(saved("lara_mini")[0], cpu_experts=True)


@pytest.mark.parametrize(
    ("settings", "host", "refusal"),
    [
        ({}, 64, "memory on cuda:0.*--cpu-experts, or --weight-offload-size 26GiB"),
        ({}, 8, "Try a smaller model"),
        ({"weight_offload_size": 10 * GIB}, 64, "30 GiB of memory on cuda:0.*size 26GiB"),
        ({"weight_offload_size": 26 * GIB}, 64, None),
        ({"weight_offload_size": 26 * GIB}, 24, "26 GiB of pinned host memory"),
        ({"cpu_experts": True}, 64, None),
        ({"cpu_experts": True}, 24, "36 GiB of host memory"),
    ],
)
def test_the_fit_check_counts_offloaded_weights_against_the_host(
    monkeypatch, settings, host, refusal
):
    monkeypatch.setattr(fit, "resolve_device", lambda name: torch.device("cuda:0"))
    monkeypatch.setattr(fit, "gpu_memory", lambda device: (21 * GIB, 24 * GIB))
    monkeypatch.setattr(fit, "free_host_memory", lambda: host * GIB)
    monkeypatch.setattr(fit, "host_room_for_weights", lambda are_mapped: host * GIB)
    total, experts = (dict.fromkeys((None, "int8", "int4"), size * GIB) for size in (40, 36))
    footprint = Footprint("big", total, experts, is_quantised=True)
    if refusal:
        with pytest.raises(ModelError, match=refusal):
            fit.require_fit(footprint, Settings(disk_cache=0, **settings))
    else:
        fit.require_fit(footprint, Settings(disk_cache=0, **settings))


@needs_gpu
@pytest.mark.parametrize("mode", ["uva", "prefetch"])
@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_gpu_gives_the_same_logits(saved, drive, tokens, family, quantization, kernels, mode):
    settings = {"device": "cuda", "kernels": kernels, "quantization": quantization}
    assert_unchanged(saved(family)[0], drive, tokens, mode, 1, **settings)


@needs_gpu
@pytest.mark.parametrize("settings", [{"weight_offload_size": 64 << 20}, {"cpu_experts": True}])
def test_a_gpu_never_holds_all_the_weights(tmp_path, drive, tokens, settings):
    hf_model = tiny.save("mixtral", tmp_path, intermediate_size=8192, **DEEP)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = model_of(tmp_path, device="cuda", **settings)
    assert torch.cuda.max_memory_allocated() - before < model.weight_bytes - (60 << 20)
    expected = tiny.oracle(hf_model, tokens)
    torch.testing.assert_close(drive(model).logits(tokens), expected, atol=1e-4, rtol=0)
