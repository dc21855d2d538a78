"""Measure warmturn on one CUDA GPU, beside transformers' `generate` and the GPU's own ceilings.

The models have seeded random weights at published shapes, so nothing is downloaded. Linux only,
since the disk tier's files must be dropped from the page cache. docs/cuda.md has the results.
"""

import argparse
import gc
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor

from warmturn import LLM

SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-4B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
    },
    # Three of every four layers are gated DeltaNet, which is this model type's default.
    "Qwen3.5-4B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
    },
}
DEVICE = "cuda"
SHALLOW, DEEP = 512, 8192  # tokens in a prompt
# Each case is a number of streams, and the length of each stream's prompt.
PREFILL_CASES = ((1, SHALLOW), (32, SHALLOW), (1, DEEP))
DECODE_CASES = ((1, SHALLOW), (32, SHALLOW), (1, DEEP), (8, DEEP))
SAMPLES = 3  # every time is the median of this many
# Turn n of a history finds its state in SOURCES[n], and is TURN_TOKENS longer than turn n - 1.
SOURCES = ("cold", "host", "disk", "device")
TURN_TOKENS = 64
# A decode is timed after WARM_STEPS, for MOST_STEPS or DECODE_SECONDS, whichever ends first.
WARM_STEPS, MOST_STEPS, DECODE_SECONDS = 3, 32, 1.5
GIB = 2**30

Tokens = list[int]


@dataclass
class Figures:
    """One engine's results on one model. Rates are tokens a second, over all streams."""

    prefill: dict[str, float] = field(default_factory=dict)
    decode: dict[str, float] = field(default_factory=dict)
    first_token_ms: dict[str, float] = field(default_factory=dict)
    # The largest difference from transformers, among the 20 likeliest first tokens.
    logprob_gap: dict[str, float] = field(default_factory=dict)
    # Turns that did not find their state where they should have. Their times are left out.
    misses: list[str] = field(default_factory=list)


class Model:
    """Owns a checkpoint with random weights, its prompts, and transformers' answers to them."""

    def __init__(self, shape: dict[str, Any], folder: Path) -> None:
        self.folder = folder
        self.config: Any = transformers.AutoConfig.for_model(**shape)
        self._random = np.random.default_rng(0)
        longest = DEEP + len(SOURCES) * TURN_TOKENS
        self._histories = [self.new_prompt(longest) for _ in range(SAMPLES)]
        self.expected_logprobs: dict[str, Tensor] = {}  # of the first history, by source
        self.parameters = 0

    def new_prompt(self, length: int) -> Tokens:
        tokens: Tokens = self._random.integers(self.config.vocab_size, size=length).tolist()
        return tokens

    def new_prompts(self, streams: int, length: int) -> list[Tokens]:
        return [self.new_prompt(length) for _ in range(streams)]

    def turn(self, history: int, source: str) -> Tokens:
        return self._histories[history][: DEEP + SOURCES.index(source) * TURN_TOKENS]

    @property
    def full_layers(self) -> int:
        return int(self.config.layer_types.count("full_attention"))

    @property
    def kv_bytes_per_token(self) -> int:
        width = self.config.num_key_value_heads * self.config.head_dim
        return int(self.full_layers * 2 * width * torch.bfloat16.itemsize)

    @property
    def recurrent_bytes(self) -> int:
        config = self.config
        layers = config.layer_types.count("linear_attention")
        if not layers:
            return 0
        head = config.linear_key_head_dim * config.linear_value_head_dim
        return int(layers * config.linear_num_value_heads * head * torch.float32.itemsize)

    def create(self) -> Any:
        """Write the checkpoint, and return transformers' model of it on the GPU."""
        torch.manual_seed(0)
        with torch.device(DEVICE):
            peer = transformers.AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16)
        peer.save_pretrained(self.folder)
        self.parameters = peer.num_parameters()
        # Every token is a word of its own, so a stream has one chunk for each token.
        words = {f"w{token}": token for token in range(self.config.vocab_size)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(self.folder)
        return peer.eval()


def case_name(streams: int, depth: int) -> str:
    return f"{streams} x {depth}"


def seconds_for(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def median_seconds(work: Callable[[], object], samples: int = SAMPLES) -> float:
    return statistics.median(seconds_for(work) for _ in range(samples))


def free_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def drop_from_page_cache(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_ceilings(folder: Path) -> dict[str, float]:
    """Return the GPU's bfloat16 operations a second, and the bytes a second of each tier."""
    size, samples = 8192, 10
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE)
    source = torch.randint(256, (GIB,), dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    pinned = source.cpu().pin_memory()
    path = folder / "ceiling"
    pinned.numpy().tofile(path)
    drop_from_page_cache([path])
    with path.open("rb", buffering=0) as file:
        disk_seconds = seconds_for(lambda: file.readinto(pinned.numpy().data))
    path.unlink()
    return {
        "operations": 2 * size**3 / median_seconds(lambda: matrix @ matrix, samples),
        "device": 2 * GIB / median_seconds(lambda: target.copy_(source), samples),
        "host": GIB / median_seconds(lambda: target.copy_(pinned), samples),
        "disk": GIB / disk_seconds,
    }


def best_possible(model: Model, ceilings: dict[str, float]) -> Figures:
    """Return what the ceilings allow, if prefill only multiplied and the rest only moved bytes."""
    config, figures = model.config, Figures()
    layer_parameters = model.parameters - config.vocab_size * config.hidden_size
    attention_width = model.full_layers * config.num_attention_heads * config.head_dim
    for streams, depth in PREFILL_CASES:
        operations_per_token = 2 * layer_parameters + 2 * depth * attention_width
        figures.prefill[case_name(streams, depth)] = ceilings["operations"] / operations_per_token
    weight_bytes = model.parameters * torch.bfloat16.itemsize
    for streams, depth in DECODE_CASES:
        # Recurrent state is read and written in every step.
        stream_bytes = depth * model.kv_bytes_per_token + 2 * model.recurrent_bytes
        step_seconds = (weight_bytes + streams * stream_bytes) / ceilings["device"]
        figures.decode[case_name(streams, depth)] = streams / step_seconds
    state_bytes = DEEP * model.kv_bytes_per_token + model.recurrent_bytes
    step_ms = 1000 / figures.decode[case_name(1, DEEP)]
    figures.first_token_ms = {
        "cold": 1000 * DEEP / figures.prefill[case_name(1, DEEP)],
        "host": step_ms + 1000 * state_bytes / ceilings["host"],
        "disk": step_ms + 1000 * state_bytes / ceilings["disk"],
        "device": step_ms,
    }
    return figures


def measure_prefill(model: Model, prefill: Callable[[list[Tokens]], object]) -> dict[str, float]:
    """Time `prefill` on new prompts, up to each one's first token."""
    rates = {}
    for streams, depth in PREFILL_CASES:
        batches = [model.new_prompts(streams, depth) for _ in range(SAMPLES)]
        seconds = statistics.median(seconds_for(partial(prefill, batch)) for batch in batches)
        rates[case_name(streams, depth)] = streams * depth / seconds
    return rates


class StepClock:
    """Owns the times at which decode steps ended. It is also a streamer for `generate`."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def put(self, tokens: object = None) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def has_enough(self) -> bool:
        timed = self._times[WARM_STEPS:]
        if len(timed) <= SAMPLES:
            return False
        return len(timed) > MOST_STEPS or timed[-1] - timed[0] > DECODE_SECONDS

    @property
    def steps_per_second(self) -> float:
        timed = self._times[WARM_STEPS:]
        return (len(timed) - 1) / (timed[-1] - timed[0])


@torch.inference_mode()
def measure_transformers(model: Model) -> Figures:
    """Create the checkpoint, and measure `generate`, which keeps no state between calls."""
    peer, figures = model.create(), Figures()

    def generate(prompts: list[Tokens], new: int = 1, clock: StepClock | None = None) -> None:
        ids = torch.tensor(prompts, device=DEVICE)
        mask = torch.ones_like(ids)
        peer.generate(ids, attention_mask=mask, max_new_tokens=new, do_sample=False, streamer=clock)

    for source in SOURCES:
        ids = torch.tensor([model.turn(0, source)], device=DEVICE)
        logits = peer(ids, logits_to_keep=1, use_cache=False).logits[0, -1]
        model.expected_logprobs[source] = logits.float().log_softmax(-1).cpu()
    figures.prefill = measure_prefill(model, generate)
    figures.first_token_ms["cold"] = 1000 * DEEP / figures.prefill[case_name(1, DEEP)]
    for streams, depth in DECODE_CASES:
        clock = StepClock()
        generate(model.new_prompts(streams, depth), WARM_STEPS + MOST_STEPS, clock)
        figures.decode[case_name(streams, depth)] = streams * clock.steps_per_second
    return figures


def prefill_unstored(llm: LLM, prompts: list[Tokens]) -> None:
    usage = llm.complete(prompts, max_tokens=1, temperature=0, cache_store=False).usage
    assert usage.cached_tokens < len(prompts) * 2, usage  # random prompts may share a first token


def decode_rate(llm: LLM, prompts: list[Tokens]) -> float:
    """Return the tokens a second over all streams, from when the last of them has started."""
    clock = StepClock()
    started: set[int] = set()
    stream = llm.complete(
        prompts, stream=True, max_tokens=SHALLOW, temperature=0, cache_store=False
    )
    with closing(stream):
        for chunk in stream:
            assert not chunk.finish_reason, "a stream ended before the others were timed"
            started.add(chunk.index)
            if len(started) == len(prompts) and chunk.index == 0:
                clock.put()
                if clock.has_enough:
                    break
    prefill_unstored(llm, [[0]])  # returns once the cancelled streams have left the batch
    return len(prompts) * clock.steps_per_second


class FirstTokens:
    """Owns the first-token times of one model's turns, and writes their medians to `figures`."""

    def __init__(self, model: Model, figures: Figures) -> None:
        self._model, self._figures = model, figures
        self._times: dict[str, list[float]] = {source: [] for source in SOURCES}

    def measure(self, llm: LLM, source: str) -> None:
        """Send the next turn of every history, which should find its state in `source`."""
        for history in range(SAMPLES):
            self._measure_turn(llm, history, source)

    def _measure_turn(self, llm: LLM, history: int, source: str) -> None:
        prompt = self._model.turn(history, source)
        started = time.perf_counter()
        result = llm.complete(prompt, max_tokens=1, temperature=0, logprobs=20)
        milliseconds = 1000 * (time.perf_counter() - started)
        if history == 0:
            expected = self._model.expected_logprobs[source]
            likeliest = result.choices[0].logprobs[0].top
            gap = max(abs(token.logprob - float(expected[token.id])) for token in likeliest)
            self._figures.logprob_gap[source] = gap
        restored = result.usage.cache.restored
        if source == "cold":
            as_planned = not restored
        else:
            as_planned = set(restored) == {source} and restored[source] >= DEEP - 1
        if as_planned:
            self._times[source].append(milliseconds)
            self._figures.first_token_ms[source] = statistics.median(self._times[source])
        else:
            self._figures.misses.append(f"{source}: {milliseconds:.0f} ms, {result.usage.cache}")


def measure_warmturn(model: Model, kernels: str, cache_dir: Path) -> Figures:
    figures = Figures()
    first_tokens = FirstTokens(model, figures)
    history_bytes = DEEP * model.kv_bytes_per_token * 5 // 4 + 6 * model.recurrent_bytes
    lower_tier_bytes = (SAMPLES + 1) * history_bytes
    open_llm = partial(
        LLM,
        model.folder,
        device=DEVICE,
        kernels=kernels,
        max_context=DEEP + 2 * SHALLOW,
        cache_dir=cache_dir,
        disk_cache=4 * lower_tier_bytes,
    )

    def warm_up(llm: LLM) -> None:
        for length in (SHALLOW, TURN_TOKENS):
            llm.complete(model.new_prompt(length), max_tokens=2, cache_store=False)

    # The device has room for one history, so each history pushes the one before it to the host.
    with open_llm(device_cache=history_bytes, host_cache=lower_tier_bytes, max_running=1) as llm:
        warm_up(llm)
        first_tokens.measure(llm, "cold")
        first_tokens.measure(llm, "host")
    del llm
    free_gpu_memory()

    # This restart has the default device budget. No decode step delays the streams' prefills.
    drop_from_page_cache(list(cache_dir.rglob("*.state")))
    with open_llm(decode_interval=0) as llm:
        warm_up(llm)
        first_tokens.measure(llm, "disk")
        first_tokens.measure(llm, "device")
        figures.prefill = measure_prefill(model, partial(prefill_unstored, llm))
        for streams, depth in DECODE_CASES:
            prompts = model.new_prompts(streams, depth)
            if depth == DEEP:  # the histories save some prefill, and share no page with each other
                cached = [model.turn(history, "device") for history in range(min(streams, SAMPLES))]
                prompts[: len(cached)] = cached
            figures.decode[case_name(streams, depth)] = decode_rate(llm, prompts)
    return figures


def print_table(name: str, engines: dict[str, Figures]) -> None:
    print(f"\n| {name} | {' | '.join(engines)} |\n|---{'|--:' * len(engines)}|")
    for group, title, style in (
        ("prefill", "Prefill, {} (tokens/s)", ",.0f"),
        ("decode", "Decode, {} (tokens/s)", ",.0f"),
        ("first_token_ms", "First token, {} (ms)", ",.0f"),
        ("logprob_gap", "Logprob gap, {}", ".3f"),
    ):
        columns = [getattr(figures, group) for figures in engines.values()]
        for case in dict.fromkeys(case for column in columns for case in column):
            cells = [format(column[case], style) if case in column else "" for column in columns]
            print(f"| {title.format(case)} | {' | '.join(cells)} |")
    for engine, figures in engines.items():
        for miss in figures.misses:
            print(f"{engine} missed {miss}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kernel_names = ["triton", "torch"]
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--kernels", nargs="+", choices=kernel_names, default=kernel_names)
    parser.add_argument("--folder", type=Path, help="on the drive to measure, with 25 GiB free")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    started = time.perf_counter()
    unmeasured = []

    with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
        ceilings = measure_ceilings(Path(temporary))
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        print("Ceilings:", ", ".join(f"{name} {rate:.3g}/s" for name, rate in ceilings.items()))
        report: dict[str, Any] = {"ceilings": ceilings}
        for name in arguments.models:
            folder = Path(temporary) / name
            model = Model(SHAPES[name], folder / "model")
            engines = {"transformers": measure_transformers(model)}
            for kernels in arguments.kernels:
                print(f"{time.perf_counter() - started:.0f} s: {name}, {kernels}", file=sys.stderr)
                free_gpu_memory()
                figures = engines[kernels] = measure_warmturn(model, kernels, folder / "cache")
                missing = [source for source in SOURCES if source not in figures.first_token_ms]
                unmeasured += [f"{name}, {kernels}, {source}" for source in missing]
                report[name] = {engine: asdict(results) for engine, results in engines.items()}
                if arguments.json:
                    arguments.json.write_text(json.dumps(report, indent=1))
            print_table(name, engines | {"ceiling": best_possible(model, ceilings)})
            shutil.rmtree(folder)
            free_gpu_memory()
    if unmeasured:
        sys.exit(f"No turn came from the intended tier for: {'; '.join(unmeasured)}")


if __name__ == "__main__":
    main()
