"""DeepSeek V4's attention against transformers: what it chooses, keeps and reads."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from parameters import slow
from rig import TOLERANCE, pair, words
from split_ranks import PAGE, SplitDriver, load, saved
from transformers.models.deepseek_v4 import modeling_deepseek_v4

from warmturn.core.spec import StateClass
from warmturn.core.step import Capture
from warmturn.models import load_model
from warmturn.ops.compressed import entries

FAMILY = "deepseek_v4"
INDEXED_LAYER = 1
RATE = 4  # of that layer


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)


def record_choices(model, monkeypatch):
    """Return a list that gets the entries which the indexed layer chooses in each pass."""
    attention = model.network.model.layers[INDEXED_LAYER].self_attn
    choose, choices = attention.choose, []

    def recording(*arguments):
        choices.append(choose(*arguments))
        return choices[-1]

    monkeypatch.setattr(attention, "choose", recording)
    return choices


def rows_of(driver, text, part):
    """Return the pool's row of each position of a text, in one part of its KV."""
    table = text.full if part.kind is StateClass.FULL else text.window
    pages = table[:, driver.memories[0].columns[part.layer, part.name]]
    return torch.from_numpy((pages[:, None] * PAGE + np.arange(PAGE)).ravel())


@pytest.mark.parametrize("kernels", ["auto", *slow("torch")])
def test_a_top_k_of_8_over_64_tokens_chooses_as_transformers_does(drive, monkeypatch, kernels):
    hf_model, folder = saved(FAMILY, index_topk=8)
    model = load_model(Path(folder.name), kernels=kernels)
    choices, theirs = record_choices(model, monkeypatch), []
    indexer = hf_model.model.layers[INDEXED_LAYER].self_attn.compressor.indexer
    tokens = words(64, 0)
    with indexer.register_forward_hook(lambda *call: theirs.extend(call[-1][0].tolist())):
        expected = tiny.oracle(hf_model, tokens)

    assert_close(drive(model).logits(tokens), expected)
    ours = torch.cat(choices).tolist()
    assert [sorted(row) for row in ours] == [sorted(row) for row in theirs]
    assert ours[-1] not in (list(range(8)), list(range(8, 16)))


@pytest.mark.parametrize(
    "overrides",
    [
        {"compress_rate_csa": 3, "compress_rate_hca": 40},  # the second is longer than a head
        *slow({"hc_sinkhorn_iters": 0}, {"hc_mult": 1, "sliding_window": 1, "o_groups": 1}),
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_other_shapes_of_the_family(tmp_path, drive, overrides):
    tokens = words(90, 0)
    expected = tiny.oracle(tiny.save(FAMILY, tmp_path, **overrides), tokens)
    assert_close(drive(load_model(tmp_path)).logits(tokens), expected)


@pytest.mark.slow
def test_ties_in_the_index_go_as_in_transformers_deterministic_choice(tmp_path, drive, monkeypatch):
    """With one head, about half of the scores are exactly zero."""
    select = partial(modeling_deepseek_v4.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_deepseek_v4, "select_topk_indices", select)
    tokens = words(90, 0)
    expected = tiny.oracle(tiny.save(FAMILY, tmp_path, index_n_heads=1), tokens)
    assert_close(drive(load_model(tmp_path)).logits(tokens), expected)


def test_queries_in_several_tiles_give_the_same_logits(drive, monkeypatch, tokens):
    hf_model, model = pair(FAMILY)
    monkeypatch.setattr(entries, "_TILE_ELEMENTS", 100)
    assert_close(drive(model).logits(tokens), tiny.oracle(hf_model, tokens))


def test_a_decode_uses_only_the_window_the_index_and_the_chosen_entries(monkeypatch):
    _, model = pair(FAMILY)
    choices = record_choices(model, monkeypatch)
    driver = SplitDriver([model])
    text, twin = driver.open(np.array(words(90, 0))), driver.open(np.array(words(90, 0)))
    driver.run(text.span(0, 89), twin.span(0, 89))
    [expected] = driver.run(twin.span(89, 90))
    chosen = choices[-1][0]

    positions = torch.arange(len(text.full) * PAGE)
    is_unchosen = ~torch.isin((positions + 1) // RATE - 1, chosen)
    for part in model.spec.parts:
        pool = driver.memories[0].tensors[part.layer, part.name]
        if part.kind is StateClass.WINDOW:
            pool[rows_of(driver, text, part)[: 90 - model.spec.window]] = torch.nan
        elif (part.layer, part.name) == (INDEXED_LAYER, "compressed"):
            pool[rows_of(driver, text, part)[is_unchosen]] = torch.nan
    assert_close(driver.run(text.span(89, 90))[0], expected)


def test_a_positions_kv_depends_only_on_the_tokens_up_to_it():
    _, model = pair(FAMILY)
    driver = SplitDriver([model])
    shared = 22  # inside a group at both rates, and inside a page
    texts = [driver.open(np.array(words(shared, 0) + words(20, seed))) for seed in (1, 2)]
    driver.run(*(text.span(0, shared + 20) for text in texts))
    for part in model.spec.of(StateClass.FULL):
        pool = driver.memories[0].tensors[part.layer, part.name]
        first, second = (pool[rows_of(driver, text, part)[: shared + 20]] for text in texts)
        assert_close(first[:shared], second[:shared])
        assert not torch.allclose(first[shared:], second[shared:], atol=0.1)


def resumed(driver, text, capture):
    """Return a sequence that goes on from a capture, with its own copy of the KV before it."""
    fork = driver.open(text.tokens)
    [pool] = driver.pools
    pool.copy_slot(capture.slot, fork.slot)
    pool.clone(text.full, fork.full)
    pool.clone(text.window, fork.window)
    for part in driver.models[0].spec.parts:
        if part.kind is not StateClass.RECURRENT:
            later = rows_of(driver, fork, part)[capture.position :]
            pool.tensors[part.layer, part.name][later] = torch.nan
    return fork


def close(driver, text):
    driver.free_slots.append(text.slot)
    driver.free_pages += [*text.full.ravel(), *text.window.ravel()]


@pytest.mark.parametrize(
    ("overrides", "length", "positions"),
    [
        ({}, 30, range(1, 18, 3)),
        pytest.param({}, 30, range(1, 30), marks=pytest.mark.slow),
        pytest.param(
            {"head_dim": 128, "compress_rate_hca": 128, "sliding_window": 128},
            400,
            [126, 127, 128, 129, 254, 255, 256, 301],
            marks=pytest.mark.slow,
            id="published rates",
        ),
    ],
)
def test_a_capture_resumes_anywhere_in_a_group(overrides, length, positions):
    hf_model, folder = saved(FAMILY, **overrides)
    driver = SplitDriver(load(folder, 1), pages=2000)
    text = driver.open(np.array(words(length, 0)))
    expected = tiny.oracle(hf_model, text.tokens)
    for group in np.array_split(positions, -(-len(positions) // 8)):
        captures = tuple(Capture(int(position), driver.free_slots.pop()) for position in group)
        driver.pools[0].restore_state(text.slot, None)
        assert_close(driver.run(text.span(0, length, length, captures=captures))[0], expected)
        for capture in captures:
            fork, start = resumed(driver, text, capture), capture.position
            [logits] = driver.run(fork.span(start, length, length - start))
            assert_close(logits, expected[start:])
            close(driver, fork)
            driver.free_slots.append(capture.slot)


@pytest.mark.slow
def test_the_loss_of_any_one_part_shows():
    hf_model, model = pair(FAMILY)
    driver = SplitDriver([model])
    text = driver.open(np.array(words(70, 0)))
    capture = Capture(42, driver.free_slots.pop())
    driver.run(text.span(0, 70, captures=(capture,)))
    expected = tiny.oracle(hf_model, text.tokens)[42:]
    for part in model.spec.parts:
        fork = resumed(driver, text, capture)
        is_recurrent = part.kind is StateClass.RECURRENT
        rows = fork.slot if is_recurrent else rows_of(driver, fork, part)
        driver.memories[0].tensors[part.layer, part.name][rows] = 0
        [logits] = driver.run(fork.span(42, 70, 28))
        assert (logits - expected).abs().max() > 100 * TOLERANCE, part
        close(driver, fork)


@pytest.mark.parametrize("bias", [-300.0, 300.0])
def test_scores_that_are_far_from_zero_neither_overflow_nor_vanish(tmp_path, drive, tokens, bias):
    hf_model = tiny.build(FAMILY)
    for name, weight in hf_model.named_parameters():
        if name.endswith("position_bias"):
            weight.data += bias
    hf_model.save_pretrained(tmp_path)
    logits = drive(load_model(tmp_path)).logits(tokens)
    # Scores of that size have lost some digits.
    torch.testing.assert_close(logits, tiny.oracle(hf_model, tokens), atol=1e-3, rtol=0)
