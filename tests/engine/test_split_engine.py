"""`--layer-split` through the engine: its ledger, its plan, and blending."""

import pytest
import tiny
from blended import BlendRig, arrange
from ranked import RankedRig, checkpoint, members, threaded_team
from rig import PAGE, words

from warmturn.core.spec import StateClass
from warmturn.engine.build import build_loop
from warmturn.engine.status import status_of
from warmturn.plan.planner import plan_model
from warmturn.settings import Settings
from warmturn.telemetry.prometheus import counters

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # of tiny llama: layers, K and V, heads, channels, float32


def test_the_ledger_counts_each_steps_history():
    with RankedRig("llama", layer_split=2, step_tokens=32, device="cpu") as rig:
        first = rig.ask(words(64, 1), new=5)
        rig.ask(first.history + words(20, 2), new=5)
        status = status_of(rig.scheduler, None)
    prefills = [start for step in rig.steps for start, end in step if end - start >= 8]
    assert len(prefills) >= 3
    expected = sum(-(-start // PAGE) * PAGE for start in prefills) * TOKEN_BYTES
    assert status.ledger.broadcast == {StateClass.FULL: expected}
    samples = [each for metric in counters(status.ledger, status.tiers) for each in metric.samples]
    shown = {s.labels["class"]: s.value for s in samples if "broadcast_bytes" in s.name}
    assert shown == {"full": expected, "window": 0}


@pytest.mark.slow
@pytest.mark.parametrize(("tensor_size", "kv"), [(1, "auto"), (2, "int8")])
def test_the_plan_is_what_the_ranks_allocate(tensor_size, kv):
    flags = {"tensor_parallel_size": tensor_size, "layer_split": 2, "kv_cache_dtype": kv}
    path = checkpoint("lara_mini")
    plan = plan_model(str(path), **flags)
    budget = 4 << 20
    settings = Settings(
        device="cpu", device_cache=budget * plan.gpus, disk_cache=0, step_tokens=4096, **flags
    )
    team = threaded_team(path, settings)
    try:
        loop = build_loop(team.leader.model, settings, lambda answer: None, team=team)
        each = plan.to_json()["each_gpu"]
        layout = loop.cache.config.layout
        assert each["bytes_per_token"] == layout.token_bytes[StateClass.FULL]
        for model in (member.model for member in members(team)):
            assert each["scratch_bytes"] == model.split.scratch(model.spec, 0).nbytes
        # The server's context also ends at the model's, so compare the pages that give it.
        capacity = loop.scheduler.config.capacity
        fixed = layout.window_pages(4096) + layout.window_columns + layout.state_pages + 1
        held = (capacity.pages - fixed) * layout.page_tokens
        assert plan.placement.history_tokens(budget * plan.gpus) == held > 0
    finally:
        team.close()


class RankedBlendRig(BlendRig):
    def __init__(self, path, **options):
        self._path = path
        hf_model = tiny.save("llama", path, num_hidden_layers=5)
        super().__init__(pair=(hf_model, None), **options)

    def _start_team(self):
        self.team = threaded_team(self._path, self.settings)
        self.model = self.team.leader.model
        return self.team


def rank_tokens_differently(group):
    """As another order of summing would at a near tie. Only a blend adds up vectors."""
    all_reduce = group.all_reduce
    group.all_reduce = lambda x: all_reduce(x.flip(0) if x.ndim == 1 else x)


@pytest.mark.slow
@pytest.mark.parametrize("tensor_size", [1, 2])
def test_a_blend_chooses_and_computes_what_one_rank_would(tensor_size, tmp_path):
    rig = RankedBlendRig(tmp_path, layer_split=2, tensor_parallel_size=tensor_size, pages=4000)
    try:
        for member in members(rig.team)[tensor_size:]:
            rank_tokens_differently(member.model.ranks.tensor)
        tokens, blend = arrange([words(70, 1), words(90, 2)])
        turn = rig.ask(tokens + words(30, 3), blend)
        assert rig.is_inexact(turn)
    finally:
        rig.team.close()
