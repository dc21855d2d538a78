"""Step's chain of prediction heads: its guesses, and its state in every kind of hit."""

import random
from functools import cache

import pytest
import tiny
import torch
from memory_store import MemoryStore
from parameters import slow
from ranked import RankedRig
from rig import PAGE, TOLERANCE, Rig, words
from safetensors.torch import load_file, save_file
from step_heads import HEADS, reference_guesses, save_with_heads, with_heads

from warmturn.core.request import Handover, Mark
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.errors import ModelError
from warmturn.runner.loading import load
from warmturn.settings import Settings

# warmturn pairs a history's first tokens with zeros, where the reference has no row. After a window
# for each head, those rows are out of every head's reach.
LONG = HEADS * (tiny.WINDOW + 1)
MTP = Settings(dtype="float32", disk_cache=0, speculate="mtp")


@cache
def paired():
    return load(with_heads()[0], MTP)


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)


class Guesses:
    """Notes the heads' logits for each history, and makes a random prefix of their drafts right."""

    def __init__(self, rig, monkeypatch):
        self.seen = []  # each a history, and the logits of its drafts
        self._rig = rig
        self._rounds = []
        self._random = random.Random(0)
        network = rig.model.drafter
        drafter = rig.loop._speculator.drafter
        self._guess = type(network).guess.__get__(network)
        self._propose = type(drafter).propose.__get__(drafter)
        monkeypatch.setattr(network, "guess", self._noting_guess)
        monkeypatch.setattr(drafter, "propose", self._corrected)

    def _noting_guess(self, batch, carried):
        logits, carried = self._guess(batch, carried)
        self._rounds.append(logits.cpu())
        return logits, carried

    def _corrected(self, rooms):
        self._rounds = []
        drafts = self._propose(rooms)
        by_count = sorted(rooms, key=lambda sequence: -rooms[sequence].drafts)
        for row, sequence in enumerate(by_count):
            logits = [each[row] for each in self._rounds if row < len(each)]
            self.seen.append((sequence.tokens.ids.tolist(), torch.stack(logits)))
        for sequence, tokens in zip(rooms, drafts, strict=True):
            for index in range(self._random.randint(0, len(tokens))):
                known = [*sequence.tokens.ids.tolist(), *tokens[:index]]
                tokens[index] = int(tiny.oracle(self._rig.hf_model, known)[-1].argmax())
        return drafts

    def error(self):
        """The largest difference from the reference, over all that were noted."""
        assert self.seen
        gaps = []
        for history, logits in self.seen:
            expected = reference_guesses(self._rig.hf_model, with_heads()[1], history)
            gaps.append(
                (logits[:HEADS] - expected[: len(logits)]).abs().nan_to_num(torch.inf).max()
            )
        return max(gaps)


def rig_with_heads(folder=None, **options):
    return Rig("step3p5", folder, model=paired(), draft_tokens=HEADS + 1, **options)


@pytest.mark.parametrize("tier", ["disk", *slow("device", "host")])
def test_the_heads_guess_as_the_reference_cold_and_after_a_hit(tier, tmp_path, monkeypatch):
    rig = rig_with_heads(tmp_path, host_cache=2**24, separate_host=True)
    cold = Guesses(rig, monkeypatch)
    history = rig.ask(words(LONG, 1), new=12, temperature=0).history
    assert 0 < rig.ledger.speculation.accepted < rig.ledger.speculation.drafted
    assert history[LONG:] == tiny.oracle(rig.hf_model, history[:-1])[LONG - 1 :].argmax(-1).tolist()
    assert cold.error() < TOLERANCE

    if tier == "host":
        rig.push_down(1)
        rig.settle()
    elif tier == "disk":
        rig.restart()
    restored = Guesses(rig, monkeypatch)
    assert rig.ask(history, new=6, temperature=0).reuse.restored == {tier: len(history) - 1}
    assert restored.error() < TOLERANCE


@pytest.mark.parametrize("is_handover", slow(False, True))
def test_another_server_guesses_as_the_reference_from_the_remote_tier(is_handover, monkeypatch):
    store = MemoryStore()
    monkeypatch.setattr("warmturn.store.remote.tier.connect", lambda *url, **kind: store)
    writer, reader = (rig_with_heads(remote_cache="redis://store", patience=60) for _ in range(2))
    prompt = words(LONG + 2, 1)
    if is_handover:
        writer.ask(prompt, new=1, handover=Handover.SEND)
        options = {"handover": Handover.RECEIVE}
    else:
        prompt = writer.ask(prompt, new=9, temperature=0).history
        options = {}
    writer.settle()
    guesses = Guesses(reader, monkeypatch)
    turn = reader.ask(prompt, new=8, temperature=0, **options)
    assert turn.reuse.restored == {"remote": len(prompt) - 1}
    assert guesses.error() < TOLERANCE
    for rig in (writer, reader):
        rig.close(flush=False)


@pytest.mark.parametrize("lost", slow((0, "hidden"), (2, "hidden"), (1, "v")))
def test_without_a_part_of_the_heads_state_the_comparison_fails(lost, monkeypatch):
    rig = rig_with_heads()
    history = rig.ask(words(LONG, 1), new=1).history
    guesses = Guesses(rig, monkeypatch)
    guess = rig.model.drafter.guess

    def forgetting(batch, carried):
        (span,) = batch.spans
        row = span.slot
        if lost in batch.memory.columns:  # a row of KV in the middle of the window
            row = span.window[2, batch.memory.columns[lost]] * PAGE
        batch.memory.tensors[lost][row] = 0
        return guess(batch, carried)

    monkeypatch.setattr(rig.model.drafter, "guess", forgetting)
    assert rig.ask(history, new=HEADS + 1, temperature=0).cached == LONG
    assert guesses.error() > 100 * TOLERANCE


@pytest.mark.slow
def test_snapshots_of_concurrent_prefills_under_an_odd_budget(monkeypatch):
    rig = rig_with_heads(step_tokens=11)
    marks = [Mark(LONG + 1, anchor=True)]
    guesses = Guesses(rig, monkeypatch)
    turns = [rig.send(words(LONG + 5 + n, n), 12, marks, temperature=0) for n in range(4)]
    rig.wait(*turns)
    assert rig.ledger.speculation.accepted
    for turn in turns:
        assert rig.ask(turn.history, new=4).cached == len(turn.history) - 1
        assert rig.ask([*turn.prompt[: LONG + 1], 1], new=4, marks=marks).cached == LONG + 1
    assert guesses.error() < TOLERANCE


def test_a_repeated_prompt_hits_as_it_does_without_speculation():
    rig = rig_with_heads()
    assert [rig.ask(words(200, 1), new=3, temperature=0).cached for _ in range(2)] == [0, 199]
    assert rig.ledger.speculation.drafted


@pytest.mark.parametrize("flag", slow("tensor_parallel_size", "layer_split"))
def test_two_ranks_guess_as_the_reference_after_a_restart(flag, tmp_path, monkeypatch):
    options = {"speculate": "mtp", "path": with_heads()[0], "draft_tokens": HEADS, flag: 2}
    with RankedRig("step3p5", tmp_path, **options) as rig:
        history = rig.ask(words(LONG, 1), new=5, temperature=0).history
        rig.restart()
        guesses = Guesses(rig, monkeypatch)
        assert rig.ask(history, new=8, temperature=0).reuse.restored == {"disk": len(history) - 1}
        assert guesses.error() < TOLERANCE


def _without(folder, dropped):
    save_with_heads(folder)
    weights = load_file(folder / "model.safetensors")
    kept = {name: weight for name, weight in weights.items() if not dropped(name)}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        (["layers.4.", "layers.5.", "layers.6."], "no multi-token-prediction head"),
        (["layers.6."], r"missing.*layers\.6\.eh_proj"),
        (["layers.5.mlp.up_proj"], "missing.*up_proj"),
    ],
)
def test_missing_heads_are_refused(dropped, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load(_without(tmp_path, lambda name: any(part in name for part in dropped)), MTP)


@pytest.mark.slow
def test_heads_without_an_output_matrix_use_the_targets(tmp_path):
    model = load(_without(tmp_path, lambda name: "shared_head.output" in name), MTP)
    assert all(head._output is model.target.network.lm_head for head in model.drafter._heads)
    rig = Rig("step3p5", model=model, draft_tokens=HEADS)
    rig.ask(words(20, 1), new=6)
    assert rig.ledger.speculation.drafted
