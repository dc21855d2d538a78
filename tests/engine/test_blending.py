"""Blended prompts on the real step loop, against a reference built on transformers."""

import random
from dataclasses import replace

import pytest
import tiny
import torch
from blended import HEAD, BlendRig, arrange, deep_pair, reusable
from rig import pair, words

from warmturn.core.request import Cause
from warmturn.errors import WarmturnError
from warmturn.models.blending import blend_refusal
from warmturn.runner import blending
from warmturn.scheduler.blending import longest_sequence

A, B, C = words(45, 1), words(60, 2), words(37, 3)
BLENDS = ["glm4_moe", "llama", "minimax_m2", "ministral3", "mixtral", "qwen2", "qwen3", "qwen3_moe"]
BLENDS += ["qwen3_vl", "qwen3_vl_moe"]


def recomputed(blend):
    return sum(piece.recomputed for piece in blend.pieces)


def assert_chunks_hit(turn, tier="device"):
    blend = turn.request.prompt.blend
    assert turn.reuse.computed.get(Cause.BLENDED, 0) == recomputed(blend)
    assert turn.reuse.restored.get(tier, 0) == reusable(blend) - recomputed(blend)


def reorder(rig, share=0.25):
    rig.ask(*arrange([A, B, C], share))
    turn = rig.ask(*arrange([C, A, B], share, seed=1))
    assert_chunks_hit(turn)
    assert rig.is_inexact(turn) == (share < 1)
    rig.settle()


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_chunks_are_reused_in_another_order(share):
    reorder(BlendRig(), share)


@pytest.mark.parametrize("family", tiny.families(quick=("ministral3",)))
def test_every_family_is_right_or_refused(family):
    refusal = blend_refusal(pair(family)[1])
    if family in BLENDS:
        assert refusal is None
        reorder(BlendRig(family))
    else:
        assert any(cause in refusal for cause in ("recurrent", "sliding-window", "latent"))


def rope(kind, **fields):
    return {"rope_parameters": tuple({"rope_type": kind, "rope_theta": 1e4, **fields}.items())}


ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 512}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"kernels": "torch"}),
        ("minimax_m2", {"kernels": "torch"}),
        ("llama", {"layers": 20}),
        ("llama", {"layers": 20, "kernels": "torch"}),
        ("mistral", {"sliding_window": None}),
        ("llama", rope("linear", factor=4.0)),
        ("llama", rope("dynamic", factor=4.0)),
        ("llama", rope("yarn", **ORIGINAL)),
        ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
        ("llama", rope("proportional", partial_rotary_factor=0.5)),
    ],
)
def test_other_kernels_and_rotary_embeddings(family, overrides):
    reorder(BlendRig(pair=deep_pair(family, **overrides)))


def test_the_answer_is_the_same_whether_or_not_the_chunks_were_cached(monkeypatch):
    long = words(300, 4)  # two pieces
    short = words(17, 5)  # a quarter of its one piece rounds to nothing
    prompt = arrange([B, long, short, A, B], seed=2)
    cold = BlendRig(step_tokens=24).ask(*prompt)
    rig = BlendRig()
    rig.ask(*arrange([A, B, long, short]))
    monkeypatch.setattr(blending, "_POSITIONS_IN_A_PASS", 2000)
    warm = rig.ask(*prompt)
    assert_chunks_hit(warm)
    assert cold.cached < 60 < warm.cached
    if "compiled" in rig.model.backend.name:
        assert torch.equal(cold.logits[0], warm.logits[0])


def test_exact_requests_share_only_what_comes_before_the_first_chunk():
    rig = BlendRig()
    tokens, blend = arrange([A, B], start=words(30, 9))
    first = rig.ask(tokens, blend)
    exact = rig.ask(first.history + words(3, 5))
    assert exact.cached == blend.chunks[0].start
    assert set(exact.reuse.computed) == {Cause.NEW}
    assert rig.ask(A + words(2, 6)).cached == 0

    other_share = rig.ask(tokens, replace(blend, share=0.5))
    assert other_share.cached == blend.chunks[0].start + reusable(blend) // 2 + 1
    assert Cause.CHANGED not in other_share.reuse.computed


def test_chunks_that_begin_alike_share_no_blended_state():
    rig = BlendRig()
    rig.ask(*arrange([A, B]))
    edited = B[:50] + words(10, 7)
    turn = rig.ask(*arrange([A, edited]))
    assert turn.reuse.matched <= turn.request.prompt.blend.chunks[1].start + HEAD
    assert turn.reuse.computed[Cause.BLENDED] > 0  # the chunks' own common prefix did hit


def test_the_next_turn_hits_whole_even_if_it_marks_one_more_chunk():
    rig = BlendRig()
    tokens, blend = arrange([A, B])
    first = rig.ask(tokens, blend)
    tokens, added = arrange([C], start=first.history)
    turn = rig.ask(tokens, replace(blend, chunks=blend.chunks + added.chunks))
    assert turn.cached == len(first.history) - 1
    assert set(turn.reuse.computed) == {Cause.NEW}


@pytest.mark.parametrize("other", [{"tenant": "other"}, {"salt": "other"}])
def test_tenants_and_salts_share_no_chunks(other):
    rig = BlendRig()
    rig.ask(*arrange([A, B]))
    assert rig.ask(*arrange([B, A], seed=1), **other).cached == 0
    assert_chunks_hit(rig.ask(*arrange([B, A], seed=1)))


def test_a_request_that_stores_nothing_can_hit_chunks():
    rig = BlendRig()
    rig.ask(*arrange([A]))
    for seed in (1, 2):
        turn = rig.ask(*arrange([B, A], 0, seed), cacheable=False)
        assert turn.cached == len(A) - HEAD
    rig.settle()


def test_the_ledger_counts_the_tokens_that_the_model_ran():
    rig = BlendRig()
    turns = [rig.ask(*arrange(order, seed=len(order)), new=1) for order in ([A, B], [B, C, A])]
    assert rig.ledger.requests == 2
    assert rig.ledger.restored.total() == sum(turn.cached for turn in turns)
    assert rig.ledger.computed.total() == sum(end - start for s in rig.steps for start, end in s)


def test_chunks_survive_a_restart_and_a_damaged_one_is_a_counted_miss(tmp_path):
    rig = BlendRig(folder=tmp_path)
    tokens, blend = arrange([A, B, C])
    rig.ask(tokens, blend)
    rig.restart()
    assert rig.ask(tokens, blend).reuse.restored == {"disk": len(tokens) - 1}
    assert_chunks_hit(rig.ask(*arrange([C, B, A], seed=1)), "disk")
    rig.restart()
    for file in rig.files():
        file.write_bytes(file.read_bytes()[:-40] + bytes(40))
    turn = rig.ask(*arrange([B, A], seed=2))
    assert turn.reuse.computed[Cause.DAMAGED] == len(A) + len(B) - 2 * HEAD
    rig.close()


def test_chunks_load_from_host_ram_and_are_computed_again_once_evicted():
    rig = BlendRig(host_cache=2**22, separate_host=True)
    rig.ask(*arrange([A, B]))
    rig.push_down(rig.cache.config.tier_names.index("host"))
    rig.settle()
    assert_chunks_hit(rig.ask(*arrange([B, A], seed=1)), "host")
    rig.close()

    rig = BlendRig()
    rig.ask(*arrange([A, B]))
    for point in [point for node in rig.cache._tree for point in node.points]:
        rig.cache._residency.drop(point, 0)
    turn = rig.ask(*arrange([B, A], seed=1))
    assert turn.reuse.computed[Cause.EVICTED] == len(A) + len(B) - 2 * HEAD


def test_requests_that_come_together_compute_a_new_chunk_once():
    rig = BlendRig(step_tokens=32)
    prompts = [arrange([B], seed=seed) for seed in (1, 2, 3)]
    turns = [rig.send(tokens, blend=blend) for tokens, blend in prompts]
    rig.wait(*turns)
    assert sorted(turn.cached > 0 for turn in turns) == [False, True, True]


def test_a_long_blended_prompt_leaves_decodes_their_turns():
    rig = BlendRig(step_tokens=64)
    documents = [words(100, seed) for seed in range(10, 16)]
    rig.ask(*arrange(documents))
    rig.steps.clear()
    decode = rig.send(words(5, 1), new=12)
    tokens, blend = arrange(documents[::-1], seed=1)
    turn = rig.send(tokens, new=1, blend=blend)
    rig.until(lambda: turn.outcome)
    assert max(sum(end - start for start, end in step) for step in rig.steps) <= 64
    assert len(decode.reply) == len(rig.steps) > 4
    rig.wait(decode, turn)


def test_a_reply_ends_where_its_chunk_would_no_longer_fit():
    rig = BlendRig(pages=50)
    tokens, blend = arrange([B, A])
    turn = rig.send(tokens, 100, blend=blend)
    rig.wait(turn)
    assert turn.outcome.reason == "length"
    assert len(turn.history) == longest_sequence(blend, rig.cache) < rig.context


def test_a_prompt_whose_beginning_is_cached_twice_still_finds_room_for_its_chunk():
    rig = BlendRig(pages=115, step_tokens=64, near=1000)  # so that neither waits for the other
    start = words(150, 8)
    tokens, blend = arrange([words(130, 9)], start=start)
    exact = rig.send(start, new=1)
    turn = rig.send(tokens, blend=blend, marks=[100])
    rig.wait(exact, turn)
    rig.settle()


def test_ngram_drafts_never_carry_tags():
    rig = BlendRig(speculate="ngram")
    tokens, blend = arrange([A, B])
    turn = rig.send(tokens + tokens[: blend.chunks[0].start] + A[:6], 8, blend=blend)
    rig.wait(turn)
    assert len(turn.reply) == 8


def test_a_chunk_that_makes_the_model_fail_ends_only_its_request(monkeypatch):
    rig = BlendRig()
    forward = rig.forward

    def fail_on_b(spans, memory, tape=None, **fed):
        if any(span.start == 0 and span.tokens[:8].tolist() == B[:8] for span in spans):
            raise RuntimeError("no memory")
        return forward(spans, memory, tape, **fed)

    monkeypatch.setattr(rig, "forward", fail_on_b)
    bad, good = (rig.send(t, blend=b) for t, b in (arrange([B]), arrange([A, C], seed=1)))
    rig.wait(good)
    assert isinstance(bad.outcome, WarmturnError)
    rig.settle()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]
)
def test_crowded_requests_are_right_through_preemptions_and_cancels(seed, tmp_path):
    rng = random.Random(seed)
    folder = tmp_path if seed % 2 else None
    rig = BlendRig(folder=folder, pages=80, max_running=rng.choice([1, 3, 4]), step_tokens=40)
    documents = [words(rng.randint(17, 60), 50 + number) for number in range(5)]
    turns = []
    for _ in range(10):
        chosen = rng.choices(documents, k=rng.randint(1, 3))
        tokens, blend = arrange(chosen, rng.choice([0, 0.3, 1]), rng.randrange(2))
        blend = blend if rng.random() < 0.8 else None
        tenant = rng.choice(["", "", "other"])
        turns.append(rig.send(tokens, rng.randint(1, 25), blend=blend, tenant=tenant))
        for _ in range(rng.randrange(6)):
            rig.step()
        if rng.random() < 0.2:
            rig.cancel(rng.choice(turns))
    rig.wait(*turns)
    for turn in turns:
        if turn.reply:
            assert turn.cached + sum(turn.reuse.computed.values()) == len(turn.prompt)
    rig.settle()
    rig.close()


def test_a_packed_chunk_with_no_room_to_unpack_is_computed_again():
    rig = BlendRig(pages=70, pack="all")
    document = words(68, 9)
    rig.ask(*arrange([document]))
    rig.push_down(rig.cache.config.packed_tier)
    rig.settle()
    tokens, blend = arrange([document], start=words(110, 8))
    turn = rig.send(tokens, blend=blend)
    for _ in range(500):
        if not turn.outcome:
            rig.step()
    assert turn.outcome
    rig.wait(turn)
    assert turn.reuse.computed[Cause.EVICTED] == reusable(blend)
    rig.settle()
    rig.close()
