"""Ranks that split the layers give one rank's logits, with a share of its work and of its state."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
from split_ranks import PAGE, SplitDriver, load, saved

from warmturn.core.layer_split import homes, rank_share
from warmturn.core.layout import Layout
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.core.step import Capture
from warmturn.errors import ConfigError
from warmturn.models.layer_split import reserve_scratch, take_broadcast_bytes
from warmturn.models.layer_split.division import balanced_shares
from warmturn.models.layer_split.histories import plan_reads
from warmturn.models.layer_split.scratch import Scratch
from warmturn.ops.backend import GraphLimits
from warmturn.scheduler import divide

TOLERANCE = 1e-4
FULL, WINDOW, RECURRENT = StateClass
LAYER_BYTES = 2 * 2 * 16 * 4  # of a token: K and V, with two heads of 16 channels in float32
slow = pytest.mark.slow


@cache
def split(family, ranks, **options):
    return load(saved(family)[1], ranks, **options)


def words(count, seed):
    return np.random.default_rng(seed).integers(3, 128, count)


def mixed_steps(driver):
    """Yield a text, a span and its logits, for every kind of span beside every other."""
    first, second, third = (driver.open(words(90, seed)) for seed in range(3))
    fork = driver.open(first.tokens)
    capture = Capture(50, fork.slot)
    steps = [
        [(first, 0, 37, 1), (second, 0, 3, 1)],  # a prefill that is shorter than the ranks
        [(second, 3, 4, 1), (first, 37, 70, 0, (capture,)), (third, 0, 41, 41)],  # scoring
        [(first, 70, 71, 1), (second, 4, 9, 5), (third, 41, 42, 1)],  # decodes and drafts
        [(second, 9, 60, 20), (first, 71, 72, 1), (third, 42, 63, 1), (fork, 50, 69, 2)],
        [(first, 72, 73, 1), (second, 60, 61, 1), (third, 63, 64, 1), (fork, 69, 70, 1)],
    ]
    for number, step in enumerate(steps):
        if number == 3:  # the fork resumes from the capture, and shares the pages before it
            block = capture.position // PAGE
            for own, shared in ((fork.full, first.full), (fork.window, first.window)):
                own[:block] = shared[:block]
                for pool in driver.pools:
                    pool.clone(shared[block], own[block])
        spans = [
            text.span(start, end, logits, captures=captures[0] if captures else ())
            for text, start, end, logits, *captures in step
        ]
        yield from zip((text for text, *_ in step), spans, driver.run(*spans), strict=True)


def assert_matches_transformers(family, models):
    hf_model, _ = saved(family)
    expected = cache(lambda text: tiny.oracle(hf_model, text.tokens))
    for text, span, logits in mixed_steps(SplitDriver(models)):
        wanted = expected(text)[span.end - span.logits : span.end]
        torch.testing.assert_close(logits, wanted, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [
        ("lara_mini", 2, {}),  # every class of state
        pytest.param("gemma4", 2, {"kernels": "torch"}, marks=slow),  # layers that share KV
        pytest.param("kimi_linear", 4, {}, marks=slow),  # latents, and ranks that own no layer
        pytest.param("gpt_oss", 3, {"kernels": "torch"}, marks=slow),  # sinks
        pytest.param("falcon_h1", 2, {"tensor_size": 2}, marks=slow),  # two classes in a layer
        ("glm_moe_dsa", 2, {}),  # an index, and a choice that another layer takes over
        pytest.param("deepseek_v32", 2, {"kernels": "torch", "tensor_size": 2}, marks=slow),
        # The groups of an index, and n-grams, that straddle the ranks' pieces.
        pytest.param("glm5_next", 2, {}, marks=slow),
        pytest.param("qwen4_exp", 3, {}, marks=slow),
    ],
)
def test_ranks_give_the_logits_of_transformers(family, ranks, options):
    assert_matches_transformers(family, split(family, ranks, **options))


@slow
def test_narrow_kv_gives_the_bits_of_one_rank():
    found, expected = (
        [logits for *_, logits in mixed_steps(SplitDriver(split("gemma3", ranks, kv="fp8")))]
        for ranks in (2, 1)
    )
    if "compiled" not in split("gemma3", 1, kv="fp8")[0].backend.name:
        pytest.skip("only the native kernels round a token alike in any batch")
    assert torch.equal(torch.cat(found), torch.cat(expected))


@slow
def test_sparse_attention_gives_the_bits_of_one_rank_where_the_scratch_is_short(monkeypatch):
    """The owner attends for one prefill, whose positions are too large for bfloat16."""
    monkeypatch.setattr("warmturn.core.layer_split._SCRATCH_SPARE_TOKENS", 2 * PAGE)
    logits = []
    for ranks in (2, 1):
        models = load(saved("glm_moe_dsa")[1], ranks, dtype="bfloat16", kv="int8")
        if "compiled" not in models[0].backend.name:
            pytest.skip("only the native kernels round a token alike in any batch")
        for model in models:
            reserve_scratch(model, 400)
        driver = SplitDriver(models)
        texts = [driver.open(words(400, seed)) for seed in range(2)]
        driver.run(*(text.span(0, 380) for text in texts))
        logits.append(torch.cat(driver.run(*(text.span(380, 400, 9) for text in texts))))
    assert torch.equal(*logits)


def test_the_owner_attends_for_prefills_that_the_scratch_cannot_hold(monkeypatch):
    monkeypatch.setattr("warmturn.core.layer_split._SCRATCH_SPARE_TOKENS", 2 * PAGE)
    hf_model, folder = saved("llama")
    models = load(folder, 2)
    for model in models:
        reserve_scratch(model, 60)
    driver = SplitDriver(models)
    texts = [driver.open(words(60, seed)) for seed in range(4)]
    starts = [40, 20, 59, 35]
    driver.run(*(text.span(0, start) for text, start in zip(texts, starts, strict=True)))
    take_broadcast_bytes(models[0])

    with watched(models[0]) as events:
        found = driver.run(*(text.span(at, 60) for text, at in zip(texts, starts, strict=True)))
    assert [rows for name, _, rows in events if name == "mlp"] == [10 + 20 + 1 + 13] * 2
    for text, logits in zip(texts, found, strict=True):
        expected = tiny.oracle(hf_model, text.tokens)[-1:]
        torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)
    assert take_broadcast_bytes(models[0]) == {FULL: 20 * 2 * LAYER_BYTES}


@contextmanager
def watched(model):
    """Note the rows that enter each MLP, and each broadcast of KV, as they happen."""
    events = []
    group = model.ranks.histories
    start_broadcast = group.start_broadcast

    def broadcast(x, source):
        events.append(("broadcast", source, x.nbytes))
        wait = start_broadcast(x, source)
        return lambda: (events.append(("wait", source, x.nbytes)), wait())

    with ExitStack() as stack:
        stack.enter_context(patch.object(group, "start_broadcast", broadcast))
        for number, layer in enumerate(model.network.base_model.layers):
            hook = layer.mlp.register_forward_pre_hook(
                lambda _, inputs, number=number: events.append(("mlp", number, inputs[0].shape[1]))
            )
            stack.enter_context(hook)
        yield events


def test_a_rank_computes_its_share_while_the_next_layer_arrives():
    models = split("lara_mini", 2)  # its layers 1 and 4 have windows, and layer 3 has full KV
    driver = SplitDriver(models)
    text, decoding = driver.open(words(100, 0)), driver.open(words(9, 1))
    driver.run(text.span(0, 38), decoding.span(0, 8))
    with watched(models[1]) as events:
        driver.run(decoding.span(8, 9), text.span(38, 98))
    assert [rows for name, _, rows in events if name == "mlp"] == [1 + 30] * 5

    # Each attention layer broadcasts its keys, and then its values.
    order = [name if name != "mlp" else layer for name, layer, _ in events]
    start, wait = ["broadcast"] * 2, ["wait"] * 2
    assert order == [*start, 0, *start, *wait, 1, 2, *start, *wait, 3, *wait, 4]
    assert [owner for name, owner, _ in events if name == "broadcast"] == [0, 0, 0, 0, 1, 1]


def test_the_indexer_works_while_the_latents_arrive():
    models = split("glm_moe_dsa", 2)  # its last layer has no indexer
    driver = SplitDriver(models)
    text = driver.open(words(100, 0))
    driver.run(text.span(0, 40))
    backend = models[1].backend
    with watched(models[1]) as events, ExitStack() as stack:
        for name in ("choose_positions", "sparse_attention"):

            def noted(*inputs, name=name, operator=getattr(backend, name), **options):  # noqa: B008
                result = operator(*inputs, **options)
                events.append((name, None, None))
                return result

            stack.enter_context(patch.object(backend, name, noted))
        driver.run(text.span(40, 100))

    parts = {40 * 16 * 4: "index", 40 * 32 * 4: "latent"}  # by their bytes
    order = [f"{name} {parts[size]}" if size in parts else name for name, _, size in events]
    start = ["broadcast index", "broadcast latent"]
    attend = ["wait latent", "sparse_attention", "mlp"]
    choose_and_attend = ["wait index", "choose_positions", *attend]
    assert order == [
        *start,
        *start,
        *choose_and_attend,
        "broadcast latent",
        *choose_and_attend,
        *attend,
    ]


@pytest.mark.parametrize(
    ("family", "ranks", "widths"), [("glm5_next", 2, [8, 24]), ("qwen4_exp", 3, [12, 32, 32])]
)
@slow
def test_an_index_of_groups_is_sent_first_and_scored_while_the_rest_arrives(family, ranks, widths):
    models = split(family, ranks)
    driver = SplitDriver(models)
    text = driver.open(words(70, 0))
    driver.run(text.span(0, 40))
    backend = models[1].backend
    choose = backend.choose_positions

    def noted(*inputs, **options):
        events.append(("choose", None, None))
        return choose(*inputs, **options)

    with watched(models[1]) as events, patch.object(backend, "choose_positions", noted):
        driver.run(text.span(40, 70))
    index, *others = sizes = [40 * width * 4 for width in widths]
    assert [size for name, _, size in events if name == "broadcast"][: len(sizes)] == sizes
    order = [size or name for name, _, size in events if name in ("wait", "choose")]
    assert order[: len(sizes) + 1] == [index, "choose", *others]


def test_only_the_pages_that_prefills_read_are_broadcast_and_counted():
    models = split("lara_mini", 2)
    driver = SplitDriver(models)
    text, decoding = driver.open(words(100, 0)), driver.open(words(60, 1))
    take_broadcast_bytes(models[0])
    with watched(models[0]) as events:
        driver.run(text.span(0, 38), decoding.span(0, 50))  # no history yet
        driver.run(decoding.span(50, 51))
        driver.run(decoding.span(51, 59, logits=8))  # with drafts
        assert not take_broadcast_bytes(models[0])
        driver.run(decoding.span(59, 60), text.span(38, 98))
    # Positions 0 to 37 lie in ten pages, and the window's, from 23 on, in five of them.
    expected = {FULL: 10 * PAGE * LAYER_BYTES, WINDOW: 5 * PAGE * 2 * LAYER_BYTES}
    assert take_broadcast_bytes(models[0]) == expected
    assert sum(size for name, _, size in events if name == "broadcast") == sum(expected.values())


def test_cached_full_kv_is_read_and_never_overwritten():
    models = split("llama", 2)
    driver = SplitDriver(models)
    text = driver.open(words(60, 0))
    driver.run(text.span(0, 40))
    pages = torch.from_numpy(text.full[:10, 0])
    before = [pool.by_page[pages] for pool in driver.pools]
    # With other tokens, any KV that was written again would differ.
    text.tokens = words(60, 1)
    [found] = driver.run(text.span(0, 60, full_kept=40))
    assert all(map(torch.equal, before, (pool.by_page[pages] for pool in driver.pools)))

    alone = SplitDriver(split("llama", 1))
    text = alone.open(words(60, 0))
    alone.run(text.span(0, 40))
    text.tokens = words(60, 1)
    [expected] = alone.run(text.span(0, 60, full_kept=40))
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)


def test_stored_state_is_keyed_by_the_split():
    models = [*split("llama", 2), *split("llama", 1)]
    assert models[0].fingerprint == models[1].fingerprint != models[2].fingerprint
    assert models[0].spec == models[1].spec


def spec_with(kinds):
    """A model whose layers have these classes of state."""
    parts = [
        Part(layer, name, kind, (64, 64) if kind is RECURRENT else (2, 16), "float32")
        for layer, kind in enumerate(kinds)
        for name in (["scan"] if kind is RECURRENT else ["k", "v"])
    ]
    return StateSpec(tuple(parts), window=64 if WINDOW in kinds else 0)


def test_scratch_that_cannot_be_had_is_refused_with_advice():
    with pytest.raises(ConfigError, match=r"scratch buffers.*lower max_context"):
        Scratch(spec_with([FULL]), 2**50, torch.device("cpu"))


@pytest.mark.parametrize("other", [FULL, WINDOW, RECURRENT])
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_same_budget_on_each_rank_holds_that_many_times_the_history(other, ranks):
    spec = spec_with([other, other, other, FULL] * 8)
    whole, share = Layout(spec), Layout(rank_share(spec, ranks))
    for kind in StateClass:
        assert share.object_bytes(kind, 100) * ranks == whole.object_bytes(kind, 100)
    assert share.replay_tokens == whole.replay_tokens
    before, after = (divide(layout, 2**30, 8, 512, 2**31).context for layout in (whole, share))
    assert ranks <= after / before < ranks * 1.02


@pytest.mark.parametrize("seed", range(10))
def test_no_two_layers_have_one_home(seed):
    rng = random.Random(seed)
    spec = spec_with(rng.choices(list(StateClass), k=rng.randint(1, 20)))
    ranks = rng.randint(2, 6)
    found, share = homes(spec, ranks), rank_share(spec, ranks)
    assert len(set(found.values())) == len({part.layer for part in spec.parts})
    room = {replace(part, layers=1) for part in share.parts}
    assert all(replace(part, layer=found[part.layer].kept_as) in room for part in spec.parts)
    for kind in StateClass:
        assert sum(part.layers for part in share.of(kind)) == len(spec.of(kind))


@pytest.mark.parametrize(("tokens", "ranks"), [(8, 4), (37, 2), (4096, 8), (4099, 3)])
def test_ranks_have_equal_tokens_and_equal_attention(tokens, ranks):
    shares = [list(chain(*balanced_shares(tokens, rank, ranks))) for rank in range(ranks)]
    assert sorted(chain(*shares)) == list(range(tokens))
    assert max(map(len, shares)) - min(map(len, shares)) <= 2
    keys_seen = [sum(share) for share in shares]
    assert max(keys_seen) - min(keys_seen) <= 2 * tokens


@pytest.mark.parametrize("layers", [[0, 1, 2, 3, 2, 2, 3], [0, 1, 2, 3, 3, 1, 3, 1, 1]])
def test_a_broadcast_never_lands_in_the_buffer_that_is_being_read(layers):
    reads = plan_reads(layers, dict.fromkeys(layers, 0))
    held = {}
    for before, read in zip([None, *reads], reads, strict=False):
        if not read.is_held:
            assert before is None or before.buffer != read.buffer
            held[read.buffer] = read.layer
        assert held[read.buffer] == read.layer
    assert any(read.is_held for read in reads)


@slow
def test_the_gpu_kernels_read_the_scratch_and_a_graph_holds_a_decode(interpreter, monkeypatch):
    """On the CPU, in Triton's interpreter, with each replay of a graph run as a plain call."""
    from graphed import interpret_in_turns

    from warmturn.ops.cuda.backend import GpuBackend
    from warmturn.ops.cuda.graphs import DecodeGraphs

    if torch.cuda.is_available():
        pytest.skip("these ranks are on the CPU, so they need the interpreter")

    def new_backend(*_):
        graphs = DecodeGraphs(lambda device: lambda forward: forward)
        return GpuBackend(graphs, libraries=False, checks=False)

    interpret_in_turns(monkeypatch)
    monkeypatch.setattr("warmturn.models.loading.choose_backend", new_backend)
    hf_model, folder = saved("llama")
    driver = SplitDriver(load(folder, 2))
    text, other = driver.open(words(14, 0)), driver.open(words(2, 1))
    found = [*driver.run(text.span(0, 5)), driver.run(other.span(0, 1), text.span(5, 13))[1]]
    with ExitStack() as stack:
        for model in driver.models:
            stack.enter_context(model.backend.graphs.capturing(GraphLimits((1,), 8, 8)))
        found += driver.run(text.span(13, 14))
    assert all(model.backend.graphs.sizes == [1] for model in driver.models)
    expected = tiny.oracle(hf_model, text.tokens)[[4, 12, 13]]
    torch.testing.assert_close(torch.cat(found), expected, atol=TOLERANCE, rtol=0)
