import numpy as np
import pytest
import tiny
import torch

from warmturn.core.spec import StateClass
from warmturn.models import load_model, read_spec

pytestmark = pytest.mark.gpu


def gap(a, b):
    assert a.shape == b.shape
    return (a - b).abs().max().item() if len(a) else 0


# Between them, these have fused layers, experts, and each kind of mixer.
_QUICK = ("qwen3_5_moe", "glm4_moe", "gemma4", "lfm2_moe", "nemotron_h", "kimi_linear")


@pytest.fixture(scope="module", params=tiny.families(_QUICK))
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, tiny.save(request.param, folder), load_model(folder)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("llama", {"hidden_act": "gelu"}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("qwen3_5", {"attention_bias": True, "linear_value_head_dim": 32}),
        ("qwen3_next", {"mlp_only_layers": [1, 2]}),
    ],
)
def test_fused_layers_follow_the_config(tmp_path, drive, tokens, family, overrides):
    hf_model, model = tiny.save(family, tmp_path, **overrides), load_model(tmp_path)
    fused = model.backend.fuses and "hidden_act" not in overrides
    assert hasattr(model.network, "fused_decoder") == fused
    assert gap(drive(model).logits(tokens), tiny.oracle(hf_model, tokens)) < 1e-4


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_ragged_batches_match_one_forward(saved, drive, kernels):
    folder, hf_model, _ = saved
    model = load_model(folder, kernels=kernels)
    assert read_spec(str(folder)) == model.spec
    rng, driver = np.random.default_rng(2), drive(model)
    texts = [rng.integers(3, 128, length) for length in (150, 60, 9, 7)]
    expected = [tiny.oracle(hf_model, text) for text in texts]
    places = [driver.open(len(text)) for text in texts]
    done = [0] * len(texts)
    while live := [i for i in rng.permutation(len(texts)) if done[i] < len(texts[i])]:
        spans, wanted = [], []
        for i in live:
            size = rng.choice([1, 1, 2] if i > 1 else [1, 5, 23, 70])
            end = min(done[i] + int(size), len(texts[i]))
            logits = int(rng.choice([0, 1, end - done[i], end - done[i]]))
            spans.append(driver.span(texts[i], done[i], end, *places[i], logits))
            wanted.append(expected[i][end - logits : end])
            done[i] = end
        assert gap(driver.run(*spans), torch.cat(wanted)) < 1e-4


def test_a_capture_resumes_at_its_own_token_and_no_other(saved, drive, tokens):
    _, hf_model, model = saved
    driver, expected = drive(model), tiny.oracle(hf_model, tokens)
    slot, table = driver.open(len(tokens))
    first = driver.span(tokens, 0, 48, slot, table, logits=0, captures=(1, 20, 21, 47))
    assert driver.run(first).shape == (0, model.vocab_size)
    one, stale, middle, last = first.captures
    for position, slot in (one, middle, last):
        logits = driver.run(driver.span(tokens, position, 48, slot, table, full_kept=48))
        assert gap(logits, expected[position:]) < 1e-4
    if model.spec.of(StateClass.RECURRENT):
        for damaged in (stale.slot, driver.open(1)[0]):
            # No KV is kept, since a compressor's state shows only in the KV that is made from it.
            logits = driver.run(driver.span(tokens, 21, 48, damaged, table))
            assert gap(logits, expected[21:]) > 0.05


@pytest.mark.parametrize(
    ("dtype", "arithmetic"),
    [
        ("bfloat16", "native"),
        ("bfloat16", "widened"),
        ("bfloat16", None),
        ("float16", None),
        ("float16", "native"),
    ],
)
@pytest.mark.slow
def test_sixteen_bits_stay_close(saved, drive, tokens, dtype, arithmetic):
    folder, hf_model, _ = saved
    model = load_model(folder, dtype=dtype, arithmetic=arithmetic)
    for part in model.spec.parts:
        assert part.dtype == ("float32" if part.kind is StateClass.RECURRENT else dtype)
    gates = [p for name, p in model.network.named_parameters() if name.endswith(("A_log", ".D"))]
    assert all(gate.dtype == torch.float32 for gate in gates)
    logits, expected = drive(model).logits(tokens), tiny.oracle(hf_model, tokens)
    assert logits.dtype == torch.float32
    assert logits.isfinite().all()
    # The median, because rounding can send a token to another expert.
    assert (logits - expected).abs().median() < 0.05 * expected.std()
