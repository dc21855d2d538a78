"""`use_replayssm` through the whole engine: right answers, real hits, and unwritten state."""

import pytest
import torch
from drafting import rig_with
from parameters import slow
from ranked import RankedRig, members
from rig import Rig, Turn, pair, state_of, words

from warmturn.core.layout import Layout
from warmturn.core.scan_buffers import PERIOD
from warmturn.engine.drafting.pacing import DraftPacer
from warmturn.errors import ConfigError
from warmturn.models.loading import with_narrow_state
from warmturn.ops.native.backend import NativeBackend

# The delta rule, that with a decay for each channel, and Mamba-2.
FAMILIES = ["qwen3_5", *slow("kimi_linear", "nemotron_h")]


def buffers_of(rig):
    return list(rig.runner.memory.scan_buffers.values())


def buffered_tokens(rig, turn):
    slot = rig.loop.sequences[turn.request].slot
    [count] = {int(count) for buffer in buffers_of(rig) for count in buffer.counts[slot].flatten()}
    return count


def last_snapshot(rig):
    rig.settle()
    return state_of(rig, max(point.position for point in rig.points()))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_state_is_written_only_at_a_flush_and_a_snapshot_has_every_token(family, tmp_path):
    rig = Rig(family, tmp_path, use_replayssm=True, async_scheduling=False)
    turn = rig.send(words(10, 0), new=30)
    rig.until(lambda: turn.reply)
    slot = rig.loop.sequences[turn.request].slot
    written_at = []
    while len(turn.reply) < 29:
        before = [buffer.states[slot].clone() for buffer in buffers_of(rig)]
        rig.step()
        after = [buffer.states[slot] for buffer in buffers_of(rig)]
        if not all(map(torch.equal, before, after)):
            written_at.append(len(turn.history) - 1)
    assert written_at == [PERIOD, 2 * PERIOD]
    assert buffered_tokens(rig, turn) == 38 - 2 * PERIOD
    rig.wait(turn)

    second = rig.ask(turn.history + words(5, 1), new=6)
    assert second.cached == 39
    rig.restart()
    third = rig.ask(second.history, new=6)  # its prefill is one token, which a buffer takes
    assert third.cached + third.computed == len(second.history)
    assert third.reuse.restored == {"disk": third.cached} and third.cached >= 45


@pytest.mark.gpu
@pytest.mark.parametrize("overlapped", [False, True])
def test_preemption_call_boundaries_and_a_cancelled_reply_in_the_slot(overlapped):
    class Calling(Turn):
        calls_tools = True

        def token(self, token):
            self.at_call_boundary = len(self.reply) == 21
            super().token(token)
            return len(self.reply) == 41

    rig = Rig("qwen3_5", use_replayssm=True, async_scheduling=overlapped, max_running=1)
    cancelled = rig.send(words(17, 3), new=50)
    rig.until(lambda: len(cancelled.reply) == 5)
    assert buffered_tokens(rig, cancelled)
    rig.cancel(cancelled)

    calling = Calling(words(18, 0), 42, (), "", seed=0)
    rig.add(calling)
    rig.wait(calling)

    respelled = 3 if calling.reply[22] != 3 else 4
    turn = rig.send([*calling.history[: 18 + 22], respelled, *words(9, 1)], new=12)
    rig.until(lambda: len(turn.reply) == 5)
    assert buffered_tokens(rig, turn)
    rig.scheduler._preempt(rig.loop.sequences[turn.request], 0.0)
    rig.wait(turn)
    assert turn.cached == 18 + 21
    assert rig.ledger.preemptions == 1 and turn.computed == len(turn.prompt) - turn.cached


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["tensor_parallel_size", "layer_split"])
def test_across_ranks(flag, tmp_path):
    options = {flag: 2, "use_replayssm": True, "async_scheduling": True}
    with RankedRig("qwen3_5", tmp_path, **options) as rig:
        first = rig.send(words(10, 0), new=12)
        rig.until(lambda: len(first.reply) == 3)
        for member in members(rig.team):
            buffers = member.runner.memory.scan_buffers.values()
            assert any(buffer.counts.max() > 0 for buffer in buffers)
        rig.wait(first)
        rig.restart()
        assert rig.ask(first.history + words(5, 1), new=8).reuse.restored == {"disk": 21}


@pytest.mark.parametrize("drafter", ["ngram", *slow("mtp")])
def test_drafts_are_rolled_back_over_a_buffer_that_holds_tokens(drafter, monkeypatch):
    monkeypatch.setattr(DraftPacer, "threshold", lambda self, batch: 0.0)
    rig = rig_with(drafter, use_replayssm=True, async_scheduling=False)
    source = rig.loop._speculator.drafter
    turn = rig.send(words(5, 1) * 4, new=40, temperature=0)
    held_before_drafts = []

    def sometimes(rooms):
        if len(turn.reply) % 3:
            return [[] for _ in rooms]
        held_before_drafts.append(buffered_tokens(rig, turn))
        return [[7] * room.drafts for room in rooms.values()]

    source.propose = sometimes
    source.learn = lambda *_: None
    source.chances = lambda sequence, most: [0.5] * most
    rig.wait(turn)
    account = rig.ledger.speculation
    assert account.accepted < account.drafted and any(held_before_drafts)
    assert rig.ask(turn.history + words(4, 2)).cached == len(turn.history) - 1


@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_native_kernels_it_changes_no_bit_and_shares_stored_state(family, tmp_path):
    if not isinstance(pair(family)[1].backend, NativeBackend):
        pytest.skip("only the native kernels round alike whatever the batch")
    plain, buffered = Rig(family), Rig(family, tmp_path, use_replayssm=True)
    first, second = (rig.ask(words(10, 0), new=12) for rig in (plain, buffered))
    assert torch.equal(torch.stack(first.logits), torch.stack(second.logits))
    expected, found = last_snapshot(plain), last_snapshot(buffered)
    assert all(torch.equal(found[part], expected[part]) for part in expected)
    buffered.close()
    assert Rig(family, tmp_path).ask(second.history + words(3, 1)).cached == 21


def test_rounded_snapshots_are_taken_of_the_flushed_state():
    model = with_narrow_state(pair("qwen3_5")[1], snapshot_dtype="int8")
    rigs = [Rig("qwen3_5", model=model, use_replayssm=flag) for flag in (False, True)]
    for rig in rigs:
        rig.ask(words(10, 0), new=12)
    expected, found = map(last_snapshot, rigs)
    for key in (key for key in expected if key[1] == "scan"):
        values = [state[key].view(torch.float32) for state in (found, expected)]
        torch.testing.assert_close(*values, rtol=0, atol=values[1].abs().max().item() / 100)


def test_the_buffers_count_against_the_budget_and_leave_snapshots_as_they_were():
    plain, buffered = (Rig("qwen3_5", use_replayssm=flag) for flag in (False, True))
    layout = buffered.executor.pool.layout
    assert layout.slot_bytes > plain.layout.slot_bytes
    assert layout.state_offsets == Layout(layout.spec).state_offsets
    capacity = buffered.scheduler.config.capacity
    assert capacity.pages < plain.scheduler.config.capacity.pages
    used = capacity.pages * layout.page_bytes + capacity.slots * layout.slot_bytes
    assert used <= buffered.settings.device_cache


@pytest.mark.parametrize("family", ["llama", *slow("lfm2")])
def test_a_model_without_a_scan_is_refused(family):
    with pytest.raises(ConfigError, match="use_replayssm is set, but this model has no Mamba-2"):
        Rig(family, use_replayssm=True)
