"""The planner and the simulator under `--layer-split`."""

import json

import pytest
from typer.testing import CliRunner

from warmturn.cli import app
from warmturn.errors import ConfigError
from warmturn.plan.gpus import Gpu, find_gpu
from warmturn.sim.machine import Machine, Timer

H100 = find_gpu("H100")


def simulate(path, flags):
    arguments = ["simulate", "--model", path, *flags.split()]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_a_split_divides_the_latents_that_tensor_parallelism_copies(plan):
    alone, copied, split, both = (
        plan("latent", gpu=H100, tensor_parallel_size=tensor, layer_split=layers).to_json()
        for tensor, layers in [(1, 1), (4, 1), (1, 4), (2, 2)]
    )
    assert [each["gpus"] for each in (copied, split, both)] == [4, 4, 4]
    token = 4 * 576 * 2
    on_each = [each["each_gpu"]["bytes_per_token"] for each in (alone, copied, split, both)]
    assert on_each == [token, token, token // 4, token // 2]
    for each, gain in ((copied, 1), (split, 4), (both, 2)):
        assert each["history_tokens"] == pytest.approx(gain * alone["history_tokens"], rel=0.01)
    assert split["each_gpu"]["weight_bytes"] == alone["weight_bytes"]
    assert split["device_cache"] == 4 * (alone["device_cache"] - split["each_gpu"]["scratch_bytes"])
    sent = [each["broadcast_bytes_per_token"] for each in (copied, split, both)]
    assert sent == [0, token, 2 * token]


def test_the_plan_tells_of_padding_and_of_a_better_division(plan):
    assert "33% of the KV is padding" in " ".join(plan("latent", layer_split=3).lines())
    lines = plan("latent", gpu=H100, tensor_parallel_size=2, layer_split=2).lines()
    assert "2.0 times as many with --tensor-parallel-size 1 --layer-split 4" in lines[-1]


def test_a_split_does_not_make_weights_fit(plan):
    each = plan("latent", layer_split=4).to_json()["each_gpu"]
    room = 2**30 + each["scratch_bytes"] + 0.8 * each["weight_bytes"]
    small = Gpu("small", room / 0.95 / 2**30, 1, 1, 1)
    with pytest.raises(ConfigError, match=r"not divide the weights.*--tensor-parallel-size"):
        plan("latent", gpu=small, utilization=1, layer_split=4).device_cache()


def test_a_split_speeds_up_a_prefill_and_not_a_decode(plan):
    alone, split = (
        Timer(plan("latent", layer_split=ranks).shape, Machine().with_gpus(ranks))
        for ranks in (1, 4)
    )
    assert split.step([(0, 4096)]) == pytest.approx(alone.step([(0, 4096)]) / 4)
    assert split.step([(999, 1000)] * 8) == pytest.approx(alone.step([(999, 1000)] * 8))


def test_compressed_attention_has_no_scratch_or_broadcast_and_its_owner_attends(plan):
    alone, split = (plan("compressed", gpu=H100, layer_split=ranks) for ranks in (1, 2))
    described = split.to_json()
    assert described["each_gpu"]["scratch_bytes"] == described["broadcast_bytes_per_token"] == 0
    assert split.device_cache() == 2 * alone.device_cache()
    assert "no KV is broadcast" in " ".join(split.lines())

    def seconds_for_depth(plan):
        timer = Timer(plan.shape, Machine().with_gpus(plan.gpus))
        return timer.step([(200_000, 204_096)]) - timer.step([(100_000, 104_096)])

    assert seconds_for_depth(split) == pytest.approx(seconds_for_depth(alone))


def test_a_replay_counts_the_broadcasts_and_other_engines_refuse(save, tmp_path):
    # Two prompts of 1,024 and 1,536 tokens, of which the second extends the first.
    turns = [
        {"timestamp": 1000 * blocks, "input_length": 512 * blocks, "output_length": 1}
        | {"hash_ids": list(range(blocks))}
        for blocks in (2, 3)
    ]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(map(json.dumps, turns)))
    path, flags = save("latent"), f"{trace} --serial --device-cache 1GiB --layer-split 2"
    result = json.loads(simulate(path, f"{flags} --json"))
    assert result["broadcast_bytes"] == {"full": 1024 * 4 * 576 * 2}
    assert "other GPUs" in simulate(path, flags)
    for engine in ("vllm", "sglang"):
        with pytest.raises(ConfigError, match="--tensor-parallel-size 2 for the same GPUs"):
            simulate(path, f"{flags} --policy default,{engine}")
