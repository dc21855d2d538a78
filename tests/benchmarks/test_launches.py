"""The count of a GPU's launches and syncs, and the counter itself."""

import json

import pytest
import torch

pytest.importorskip("triton")
from benchmarks import launches
from benchmarks.counting.counter import counting
from benchmarks.counting.meta_model import load_on_meta
from benchmarks.launches import Step, count_step, layout_config
from warmturn.ops.cuda import recurrent

WORK = {
    "views": (lambda x: (x.T, x.reshape(-1), x.contiguous(), x.float(), x.new_empty(3)), 0, 0),
    "hidden copies": (lambda x: (x.T.reshape(-1), x.T.contiguous(), x.half()), 3, 0),
    "a fill and a product": (lambda x: torch.nn.functional.linear(x, x.new_zeros(3, 4)), 2, 0),
    "reads": (lambda x: (x[0, 0].item(), x.tolist(), x.cpu(), bool(x[0, 0])), 4, 4),
    "uploads": (lambda x: (torch.ones(2).to("meta"), torch.tensor([1], device="meta")), 2, 2),
    "an upload that does not wait": (lambda x: torch.ones(2).to("meta", non_blocking=True), 1, 0),
    "indices of the host": (lambda x: x[torch.tensor([0, 1])], 2, 1),
    "the host's own": (lambda x: torch.ones(2).sum().item(), 0, 0),
}


@pytest.mark.parametrize("work", WORK)
def test_the_counter_sees_every_launch_and_sync(work):
    run, launched, synced = WORK[work]
    x = torch.empty(2, 4, device="meta")
    with counting() as counts, torch.inference_mode():
        run(x)
    assert (counts.launches.total(), counts.syncs.total()) == (launched, synced)


@pytest.fixture
def without_fla(monkeypatch):
    """It takes seconds to import, and no decode runs it."""
    monkeypatch.setattr(recurrent, "_FLA_SCAN", recurrent._TRITON_SCAN)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("Qwen3.5-9B", 32),
        pytest.param("Qwen3.5-35B-A3B", 40, marks=pytest.mark.slow),
        pytest.param("Qwen3-Next-80B", 48, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("without_fla")
def test_a_decode_has_one_sync_and_few_launches_at_any_size(name, layers):
    four, eight = (
        load_on_meta(layout_config(name, num_hidden_layers=count, num_experts=16), "auto")
        for count in (4, 8)
    )
    small, large = (count_step(four, step) for step in (Step(2, 100), Step(32, 16000)))
    assert large == small
    assert large.syncs.total() == 1
    # The layers repeat in fours.
    of_four = count_step(eight, Step(2, 100)).launches.total() - small.launches.total()
    assert large.launches.total() + of_four * (layers // 4 - 1) < 1500


@pytest.mark.slow
@pytest.mark.usefixtures("without_fla")
def test_it_counts_any_config_beside_the_baseline(tmp_path, capsys):
    config = {"model_type": "mixtral", "num_hidden_layers": 1, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    launches.main([str(tmp_path / "config.json"), "--kernels", "auto", "torch", "--steps", "2,40"])
    rows = [row.split(" | ") for row in capsys.readouterr().out.splitlines()[2:]]
    fused, baseline = ([int(cell.strip(" |")) for cell in row[-2:]] for row in rows)
    assert fused[0] < baseline[0]
    assert fused[1] == 1 < baseline[1]
