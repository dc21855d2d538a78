"""On the native kernels, a token's logits and state are the same bits however it is computed.

Each test compares one forward pass over a whole text with passes that cut it at random places,
beside other texts, on other numbers of threads, and from restored state.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from gguf import GGMLQuantizationType
from gguf_files import small_llama
from prequantized import from_fixture
from safetensors.torch import load_file, save_file

from warmturn.core.layout import Layout
from warmturn.core.spec import StateClass
from warmturn.models import load_model
from warmturn.ops.backend import Backend
from warmturn.ops.native import library
from warmturn.ops.native.backend import NativeBackend

WEIGHT_TYPES = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    # float32 shows every difference in the last bit, most of which bfloat16 would round away.
    "int8": {"dtype": "float32", "quantization": "int8"},
    "int4": {"dtype": "bfloat16", "quantization": "int4"},
}
# No row is a whole number of vectors, so an element's place in a vector depends on its token's row.
_ODD_WIDTHS = {"hidden_size": 72, "intermediate_size": 100, "moe_intermediate_size": 36}
_GGUF_TYPES = ("Q6_K", "Q4_K", "Q5_K", "Q8_0", "Q4_0", "IQ4_XS", "MXFP4", "Q2_K")
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3}


@pytest.fixture(autouse=True)
def native_kernels():
    if library.load() is None:
        pytest.skip("needs the native kernels")


@pytest.fixture(autouse=True)
def restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def state_of(driver, slot, table, length):
    """Return a sequence's recurrent state, and the KV of all its tokens."""
    memory, positions = driver.memory, np.arange(length)
    state = {}
    for part in driver.model.spec.parts:
        key, rows = (part.layer, part.name), slot
        if part.kind is not StateClass.RECURRENT:
            pages = table[positions // memory.page_tokens, memory.columns[key]]
            rows = pages * memory.page_tokens + positions % memory.page_tokens
        state[key] = memory.tensors[key][rows].clone()
    return state


def run_among_others(driver, span, others, rng):
    """Return a span's logits from a batch with other sequences, on one to three threads."""
    spans = [
        driver.span(rng.integers(3, 128, 40), 0, int(rng.choice([1, 3, 40])), *other)
        for other in others
    ]
    place = int(rng.integers(len(spans) + 1))
    spans.insert(place, span)
    torch.set_num_threads(int(rng.integers(1, 4)))
    return driver.run(*spans).split([each.logits for each in spans])[place]


def assert_invariant(model, drive, length=70, sizes=(1, 1, 2, 5, 13, 33), seed=0):
    rng = np.random.default_rng(seed)
    text, driver = rng.integers(3, 128, length), drive(model, pages=length + 100)
    where = driver.open(length)
    torch.set_num_threads(1)
    cold = driver.run(driver.span(text, 0, length, *where))
    assert cold.isfinite().all()

    slot, table = driver.open(length)
    others = [driver.open(40) for _ in range(3)]
    done = 0
    while done < length:
        end = min(done + int(rng.choice(sizes)), length)
        count = int(rng.choice([1, end - done]))
        captures = [int(rng.integers(done + 1, end))] if end - done > 1 else []
        own = driver.span(text, done, end, slot, table, count, captures)
        logits = run_among_others(driver, own, others[: rng.integers(4)], rng)
        assert torch.equal(logits, cold[end - count : end]), f"logits of [{done}, {end})"
        done = end
        for capture in own.captures:
            if rng.random() < 0.3:  # go back, as a hit on the captured state does
                driver.free_slots.append(slot)
                done, slot = capture
            else:
                driver.free_slots.append(capture.slot)

    state = state_of(driver, slot, table, length)
    for key, expected in state_of(driver, *where, length).items():
        assert torch.equal(state[key], expected), key


@pytest.mark.parametrize("family", tiny.families(quick=["lara_mini"]))
def test_every_family_at_every_weight_type(tmp_path, drive, family):
    tiny.save(family, tmp_path, **_ODD_WIDTHS)
    for seed, options in enumerate(WEIGHT_TYPES.values()):
        assert_invariant(load_model(tmp_path, "cpu", **options), drive, seed=seed)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma4", _GEMMA4_EXPERTS),
        ("falcon_h1", {"mamba_rms_norm": False, "hidden_act": "swish"}),
        ("kimi_linear", {"q_lora_rank": 20, "linear_head_dim": 36}),
        ("nemotron_h", {"moe_latent_size": 20}),
        ("lara_mini", {"num_experts": 37, "num_experts_per_tok": 9, "linear_key_head_dim": 36}),
        ("llama", {"hidden_act": "gelu"}),  # not fused
    ],
)
@pytest.mark.slow
def test_variants_that_call_other_functions(tmp_path, drive, family, overrides):
    tiny.save(family, tmp_path, **_ODD_WIDTHS | overrides)
    assert_invariant(load_model(tmp_path, "cpu"), drive)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
@pytest.mark.slow
def test_the_modules_of_fused_families(tmp_path, drive, monkeypatch, family):
    """The prediction head runs on them."""
    monkeypatch.setattr(NativeBackend, "fuses", False)
    tiny.save(family, tmp_path, **_ODD_WIDTHS)
    assert_invariant(load_model(tmp_path, "cpu"), drive)


@pytest.mark.parametrize(
    ("family", "weights", "overrides"),
    [
        ("lara_mini", "float32", {"sliding_window": 1100}),
        ("gpt_oss", "int8", {"sliding_window": 1100}),
        ("qwen3_5_moe", "int4", {}),
        ("llama", "float32", {}),
        ("kimi_linear", "float32", {}),
        ("nemotron_h", "float32", {}),
    ],
)
@pytest.mark.slow
def test_a_long_context(tmp_path, drive, family, weights, overrides):
    """It has several of attention's ranges of keys, and pieces that torch gives to threads."""
    tiny.save(family, tmp_path, **_ODD_WIDTHS | overrides)
    model = load_model(tmp_path, "cpu", **WEIGHT_TYPES[weights])
    assert_invariant(model, drive, length=4000, sizes=(1, 1, 1, 4, 31, 257, 701))


@pytest.mark.parametrize(
    ("family", "window"),
    [("gemma3", 16), ("gemma4", 16), ("gpt_oss", 300), ("ministral", 300), ("mistral", 21)],
)
@pytest.mark.slow
def test_a_window_that_is_replayed_over_full_kv(tmp_path, drive, family, window):
    tiny.save(family, tmp_path, sliding_window=window, **_ODD_WIDTHS)
    model = load_model(tmp_path, "cpu")
    text, driver = np.random.default_rng(0).integers(3, 128, 1100), drive(model, pages=2000)
    slot, table = driver.open(len(text))
    cold = driver.run(driver.span(text, 0, len(text), slot, table))
    for resume in (1003, 1099):
        start = resume - Layout(model.spec).replay_tokens
        span = driver.span(text, start, len(text), slot, table, len(text) - resume)
        empty = driver.open(len(text))[1][start // driver.memory.page_tokens :]
        span = replace(span, window=empty, window_start=start, full_kept=resume)
        assert torch.equal(driver.run(span), cold[resume:])


def test_torchs_own_functions_fail_the_comparison(tmp_path, drive, monkeypatch):
    monkeypatch.setattr(NativeBackend, "batch_invariant", Backend.batch_invariant)
    tiny.save("lara_mini", tmp_path, **_ODD_WIDTHS)
    with pytest.raises(AssertionError, match="logits of"):
        assert_invariant(load_model(tmp_path, "cpu"), drive)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_a_gguf_file(tmp_path, drive, dtype):
    kinds = [GGMLQuantizationType[name] for name in _GGUF_TYPES]
    path = small_llama(width=256).quantise(kinds).write(tmp_path / "model.gguf")
    assert_invariant(load_model(path, "cpu", dtype), drive)


@pytest.mark.parametrize("name", ["autoawq", "auto-gptq-4-desc-act", "modelopt-nvfp4-experts"])
@pytest.mark.slow
def test_a_prequantised_checkpoint(tmp_path, drive, name):
    assert_invariant(load_model(from_fixture(name, tmp_path).folder, "cpu", "bfloat16"), drive)


@pytest.mark.parametrize("family", ["qwen3_moe", "lfm2_moe"])
@pytest.mark.slow
def test_a_checkpoint_in_fp8(tmp_path, drive, family):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    hf_model = tiny.save(family, tmp_path)
    hf_model.config.quantization_config = fp8
    hf_model.config.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    for name in [name for name in weights if re.search(r"(_proj|\.w\d)\.weight$", name)]:
        scale = weights[name].abs().amax((0, 1), keepdim=True) / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scale.repeat(-(-len(weights[name]) // 128), 1)
    save_file(weights, path)
    assert_invariant(load_model(tmp_path, "cpu", "float32"), drive)
