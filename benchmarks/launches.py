"""Counts the launches and syncs of one step on a GPU, without one.

    python -m benchmarks.launches
    python -m benchmarks.launches path/to/config.json --quantization int4 --list

A whole `ModelRunner.execute` runs on torch's meta device, with sampling and without graphs. A
launch is a Triton kernel, or a torch operation that computes or copies. A sync is any wait of the
host for the device.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.counting.counter import Counts, counting
from benchmarks.counting.meta_model import META, load_on_meta
from warmturn.core.layout import Layout
from warmturn.core.request import Sampling
from warmturn.core.step import BatchEntry, NewSequence, StepInput
from warmturn.models import Model
from warmturn.models.config import Config, meta_model, parse_config, read_config
from warmturn.models.layers import is_experts
from warmturn.runner.made_up_steps import MadeUpSteps, pages_in_block
from warmturn.runner.model_runner import ModelRunner
from warmturn.scheduler.budget import Capacity
from warmturn.store.device_pool import DevicePool

_SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.8)
_KERNELS = ["auto", "triton", "torch"]
_QWEN3_5 = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
LAYOUTS: dict[str, dict[str, Any]] = {
    "Qwen3.5-9B": _QWEN3_5
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 4,
    },
    "Qwen3.5-35B-A3B": _QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "Qwen3-Next-80B": {"model_type": "qwen3_next"},  # transformers' defaults are its shapes
    "Qwen3-8B": {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
}


class Step(NamedTuple):
    """So many sequences each compute `tokens`, after a history of `depth`."""

    sequences: int
    depth: int
    tokens: int = 1

    def __str__(self) -> str:
        if self.tokens > 1:
            return f"Prefill {self.tokens:,}"
        return f"Decode {self.sequences} x {self.depth:,}"


_STEPS = (Step(32, 16000), Step(1, 100), Step(256, 100000), Step(1, 0, 4096))
# torch's loops make its other steps take minutes to count.
_BASELINE_STEPS = (Step(32, 16000), Step(1, 0, 4096))


def layout_config(name: str, **overrides: object) -> Config:
    return parse_config(LAYOUTS[name] | overrides, Path(name))


def count_step(model: Model, step: Step, experts: int = 1) -> Counts:
    """Count a step of sequences that are already running, with every kernel already chosen."""
    layout = Layout(model.spec)
    context = step.depth + step.tokens
    capacity = Capacity(step.sequences * 1024 * pages_in_block(layout), step.sequences, 0, context)
    pool = DevicePool(layout, capacity.pages, capacity.slots, META)
    runner = ModelRunner(model, pool, (), lambda answer: None)
    made_up = MadeUpSteps(layout, capacity, step.sequences, model.vocab_size)
    ids = range(step.sequences)
    added = [NewSequence(index, _SAMPLING, made_up.span(index, 0, 1).tokens) for index in ids]
    first = [BatchEntry(index, made_up.span(index, 0, min(step.tokens, 2))) for index in ids]
    batch = [BatchEntry(index, made_up.span(index, step.depth, step.tokens)) for index in ids]
    try:
        for each in (StepInput(added=added, batch=first), StepInput(batch=batch)):
            with counting(experts) as counts:
                output = runner.execute(each)
            if output.failure or len(output.tokens) != step.sequences:
                raise RuntimeError(f"the step failed: {output.failure or output.sampling_errors}")
    finally:
        runner.close()
    return counts


def report(name: str, config: Config, quantization: str | None, given: argparse.Namespace) -> None:
    for kernels in given.kernels:
        model = load_on_meta(config, kernels, quantization)
        steps = given.steps or (_STEPS if kernels == "auto" else _BASELINE_STEPS)
        for step in steps:
            counts = count_step(model, step, _experts(config))
            cells = [name, quantization or "bf16", kernels, step]
            cells += [f"{counts.launches.total():,}", f"{counts.syncs.total():,}"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            if given.list:
                print("  launches:", dict(counts.launches.most_common()))
                print("  syncs:", dict(counts.syncs))


def _experts(config: Config) -> int:
    modules = meta_model(config).modules()
    return max((module.num_experts for module in modules if is_experts(module)), default=1)


def _step(text: str) -> Step:
    return Step(*map(int, text.split(",")))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"a config.json, or one of {', '.join(LAYOUTS)}")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--kernels", nargs="+", choices=_KERNELS, default=_KERNELS)
    parser.add_argument("--steps", nargs="+", type=_step, metavar="SEQUENCES,DEPTH[,TOKENS]")
    parser.add_argument("--list", action="store_true", help="also print each operation's count")
    given = parser.parse_args(arguments)
    runs = [(name, given.quantization) for name in given.models or LAYOUTS]
    if not given.models and not given.quantization:
        runs.insert(1, ("Qwen3.5-9B", "int4"))
    print("| Layout | Weights | Kernels | Step | Launches | Syncs |\n|---|---|---|---|---|---|")
    for name, quantization in runs:
        config = layout_config(name) if name in LAYOUTS else read_config(Path(name))
        report(name, config, quantization, given)


if __name__ == "__main__":
    main()
