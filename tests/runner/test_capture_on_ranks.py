"""Two ranks capture their graphs, and one or both fail. The ranks are threads on a CPU."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import split_ranks
import tiny
import torch
from rig import words
from threaded_ranks import together

from warmturn.errors import ConfigError, RankError
from warmturn.models.loading import UnreadModel
from warmturn.ops.ranks import Group
from warmturn.runner import capture_verdicts
from warmturn.runner.meeting import leave, meet
from warmturn.settings import Settings

pytest.importorskip("triton")
from graphed import ON_GPU, Captures, capture, interpret_in_turns, use_gpu_backend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(ON_GPU, reason="its ranks need the interpreter"),
    pytest.mark.usefixtures("interpreter"),
]


@pytest.fixture
def ranks(tmp_path):
    """Each rank's groups. They meet through a file, as a server's do."""
    settings = Settings(tensor_parallel_size=2)
    both = together(lambda rank: meet(tmp_path, rank, torch.device("cpu"), settings), range(2))
    yield both
    together(leave, both)


@pytest.fixture
def captures():
    return [Captures(), Captures()]


@pytest.fixture
def oracle(tmp_path):
    return tiny.save("lfm2", tmp_path / "model", layer_types=["conv"], num_hidden_layers=1)


@pytest.fixture
def models(oracle, ranks, captures, tmp_path, monkeypatch):
    interpret_in_turns(monkeypatch)
    monkeypatch.setattr(Group, "capturable", True)
    unread = []
    for own, own_captures in zip(ranks, captures, strict=True):
        use_gpu_backend(monkeypatch, own_captures)
        unread.append(UnreadModel(tmp_path / "model", "cpu", "float32", ranks=own))
    return together(UnreadModel.read, unread)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def fail_in_a_pass(model, number):
    """Fail once, between the embedding's collective and the layer's."""
    passes, conv = count(1), model.backend.conv

    def failing(*arguments):
        if next(passes) == number:
            run_out_of_memory()
        return conv(*arguments)

    model.backend.conv = failing


def assert_right_decodes(models, oracle):
    driver = split_ranks.SplitDriver(models)
    text = driver.open(words(4, 0))
    driver.run(text.span(0, 3))
    [logits] = driver.run(text.span(3, 4))
    expected = tiny.oracle(oracle, text.tokens)[3:]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def capture_one(model):
    return capture(model, sequences=1)


# A capture begins with three plain passes, for its check. The next two are its trial passes.
PLAIN_PASS, TRIAL_PASS = 2, 5


def test_the_ranks_capture_together(models):
    assert [graphs.sizes for graphs in together(capture_one, models)] == [[1], [1]]


def test_ranks_without_nccl_have_no_graphs(models, monkeypatch):
    monkeypatch.setattr(Group, "capturable", False)
    failures = {graphs.failure for graphs in together(capture_one, models)}
    assert failures == {"the ranks do not use NCCL"}


def test_no_rank_replays_a_graph_that_one_could_not_record(models, oracle, captures):
    captures[1].spoil = run_out_of_memory
    first, second = together(capture_one, models)
    assert second.failure == "the capture failed (OutOfMemoryError: CUDA out of memory)"
    assert first.failure == f"on rank 1, {second.failure}"
    assert_right_decodes(models, oracle)
    assert (captures[0].captured, captures[0].replayed) == (1, 0)


@pytest.mark.parametrize("number", [PLAIN_PASS, TRIAL_PASS])
def test_ranks_that_fail_at_one_place_fall_back(models, oracle, number):
    for model in models:
        fail_in_a_pass(model, number)
    assert all("out of memory" in graphs.failure for graphs in together(capture_one, models))
    assert_right_decodes(models, oracle)


@pytest.mark.parametrize("number", [PLAIN_PASS, TRIAL_PASS])
def test_a_rank_that_leaves_another_in_a_collective_ends_the_start(
    models, ranks, number, monkeypatch
):
    monkeypatch.setattr(capture_verdicts, "_PATIENCE_SECONDS", 0.2)
    fail_in_a_pass(models[1], number)
    with ThreadPoolExecutor(1) as thread:
        stuck = thread.submit(capture_one, models[0])
        try:
            with pytest.raises(ConfigError, match=r"failed alone.*out of memory.*enforce_eager"):
                capture_one(models[1])
        finally:
            together(leave, ranks)  # as the server does after that error
        assert isinstance(stuck.exception(), ConfigError | RankError)


def test_ranks_that_meet_out_of_step_do_not_go_on(ranks):
    ranks[0].world.started += 1
    with ThreadPoolExecutor(1) as thread:
        sound = thread.submit(capture_verdicts.verdict, ranks[0], "check", None)
        with pytest.raises(ConfigError, match="it broke"):
            capture_verdicts.verdict(ranks[1], "check", "it broke")
        assert isinstance(sound.exception(), RankError)
