"""A rank that fails alone stops the engine and is named. Ranks that fail together do not."""

import threading
from contextlib import contextmanager

import pytest
import torch
from ranked import RankedRig, checkpoint, members, settings, threaded_engine, threaded_team
from rig import Waited, words

from warmturn.api.preflight import check_model, prepare_machine
from warmturn.engine.ranks import followers
from warmturn.errors import ConfigError, ModelError, OverloadedError
from warmturn.runner.devices import rank_devices
from warmturn.runner.loading import load

slow = pytest.mark.slow


@contextmanager
def engine_whose_rank(rank, misbehaves, **fields):
    """That rank calls `misbehaves` in its last layer, between two collectives."""
    engine = threaded_engine("llama", settings(**fields))
    try:
        in_last_layer(members(engine._team)[rank], misbehaves)
        yield engine
    finally:
        engine.close()


def in_last_layer(member, action):
    [*_, mlp] = (
        part for name, part in member.model.network.named_modules() if name.endswith("mlp")
    )
    mlp.register_forward_pre_hook(lambda module, inputs: action(inputs[0]))


def failure_of_a_request(engine):
    turn = Waited(words(20, 1), 5)
    engine.submit([turn.request])
    assert turn.ended.wait(60) and not turn.reply
    assert engine.failure in str(turn.outcome)
    with pytest.raises(OverloadedError, match="the engine has stopped: rank"):
        engine.submit([Waited([5], 1).request])
    return engine.failure


def out_of_memory(hidden):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize(
    ("rank", "size"), [(1, 2), pytest.param(0, 2, marks=slow), pytest.param(2, 4, marks=slow)]
)
def test_a_rank_that_raises_alone(rank, size, monkeypatch):
    monkeypatch.setattr(followers, "GRACE_SECONDS", 0.3)
    with engine_whose_rank(rank, out_of_memory, tensor_parallel_size=size) as engine:
        failure = failure_of_a_request(engine)
    assert failure.startswith(f"rank {rank} has failed") and "OutOfMemoryError: no room" in failure


@slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_hangs(rank):
    released = threading.Event()
    try:
        with engine_whose_rank(rank, lambda _: released.wait() and None, step_timeout=2) as engine:
            assert failure_of_a_request(engine).startswith(f"rank {rank} has hung: a step has not")
    finally:
        released.set()


@slow
@pytest.mark.parametrize("overlap", [False, True])
def test_a_batch_that_is_too_large_for_every_rank_is_retried(overlap):
    with RankedRig("llama", tensor_parallel_size=2, async_scheduling=overlap) as rig:
        for member in members(rig.team):
            in_last_layer(member, lambda x: out_of_memory(x) if x.shape[-2] > 40 else None)
        turns = [rig.send(words(30, seed)) for seed in range(2)]
        too_long = rig.send(words(50, 2))
        rig.wait(*turns)
        rig.until(lambda: too_long.outcome)
        assert "no room" in str(too_long.outcome)
        assert not rig.team.followers._alarms
        assert rig.ask([*turns[0].history, 5]).cached == len(turns[0].history) - 1


@slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_command_that_fails_on_one_rank(rank, monkeypatch):
    monkeypatch.setattr(followers, "GRACE_SECONDS", 0.3)
    engine = threaded_engine("qwen3_5", settings())
    members(engine._team)[rank]._pool.restore_state = lambda slot, pages: 1 / 0
    failure = failure_of_a_request(engine)
    engine.close()
    assert failure.startswith(f"rank {rank} has failed") and "ZeroDivisionError" in failure


@slow
def test_the_ranks_share_the_cpu_threads():
    before = torch.get_num_threads()
    seen = []
    try:
        with engine_whose_rank(
            0, lambda _: seen.append(torch.get_num_threads()), threads=4
        ) as engine:
            turn = Waited(words(5, 1), 1)
            engine.submit([turn.request])
            assert turn.ended.wait(60) and seen == [2]
    finally:
        torch.set_num_threads(before)


def refused_by_rank_1(path, settings, ranks):
    if ranks.world.rank == 1:
        raise ModelError("a file is cut short: download it again")
    return load(path, settings, ranks)


def test_an_error_at_the_start_is_raised_as_it_is():
    with pytest.raises(ModelError, match=r"^a file is cut short: download it again \(on rank 1\)$"):
        threaded_team(checkpoint("llama"), settings(), refused_by_rank_1)


def test_each_rank_has_a_gpu_from_the_named_one_on(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: gpu)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    assert [device.index for device in rank_devices(settings(device="cuda:2"))] == [2, 3]
    with pytest.raises(ConfigError, match=r"4 ranks with a GPU each, but from cuda:1 .* only 3"):
        rank_devices(settings(device="cuda:1", layer_split=2))


def test_what_cannot_work_is_refused_before_loading():
    folder = str(checkpoint("llama"))
    with pytest.raises(ConfigError, match="tensor_parallel_size"):
        check_model(folder, settings(tensor_parallel_size=3, device_cache=None))
    with pytest.raises(ConfigError, match=r"rank_address is 0\.0\.0\.0, which none"):
        prepare_machine(settings(rank_address="0.0.0.0"))
    for sharding in ({}, {"tensor_parallel_size": 1, "layer_split": 2}):
        # The whole context takes 2 MiB, over all ranks.
        check_model(folder, settings(device_cache=2**21 + 2**17, max_context=4096, **sharding))
        with pytest.raises(ConfigError, match="raise device_cache to 3MiB"):
            check_model(folder, settings(device_cache=2**21 - 2**17, max_context=4096, **sharding))
