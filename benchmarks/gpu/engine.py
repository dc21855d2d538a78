"""Measures warmturn through `LLM`."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common.stepped import empty_page_cache
from benchmarks.gpu.models import SOURCES, Case, Model, Tokens
from benchmarks.gpu.report import Figures
from benchmarks.gpu.timing import SAMPLES, StepClock, free_gpu_memory, seconds_for
from warmturn import LLM

DEFAULT = "default"
# The settings to compare, by the title of their column.
VARIANTS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    "no-graphs": {"enforce_eager": True},
    "no-overlap": {"async_scheduling": False},
    "replayssm": {"use_replayssm": True},
    "triton": {"kernels": "triton"},
    "torch": {"kernels": "torch"},
}
_LONGEST_REPLY = 512  # of a decode stream, which is cancelled once it has been timed

# Takes prompts, and generates so many tokens for each.
Generate = Callable[[list[Tokens], int], object]


def measure_prefill(model: Model, generate: Generate) -> dict[str, float]:
    """Return the rates on new prompts, up to each one's first token."""
    return {
        str(case): case.streams * case.depth / _median_on_new_prompts(model, case, generate, 1)
        for case in model.cases.prefill
    }


def measure_whole(model: Model, generate: Generate) -> dict[str, float]:
    """Return the milliseconds from sending new prompts to the end of their replies."""
    return {
        str(case): 1000 * _median_on_new_prompts(model, case, generate, model.cases.reply)
        for case in model.cases.whole
    }


def _median_on_new_prompts(model: Model, case: Case, generate: Generate, new: int) -> float:
    runs = [partial(generate, model.new_prompts(case), new) for _ in range(SAMPLES)]
    return statistics.median(map(seconds_for, runs))


def measure_warmturn(model: Model, variant: str, cache_dir: Path) -> Figures:
    """Measure one of `VARIANTS`. Only the default's turns go through the lower tiers."""
    figures = Figures()
    first_tokens = _FirstTokens(model, figures)
    # With room for a few snapshots, and for the slots.
    history_bytes = model.state_bytes(model.cases.deep + 2 * _LONGEST_REPLY) * 5 // 4
    history_bytes += 8 * model.state_bytes(0)
    tier_bytes = (SAMPLES + 1) * history_bytes
    open_llm = partial(
        LLM,
        model.folder,
        device=str(model.device),
        max_context=model.cases.deep + 2 * _LONGEST_REPLY,
        cache_dir=cache_dir,
        disk_cache=4 * tier_bytes if variant == DEFAULT else 0,
        **VARIANTS[variant],
    )
    if variant == DEFAULT:
        # The device has room for one history, so each pushes the one before it to the host.
        with open_llm(device_cache=history_bytes, host_cache=tier_bytes, max_running=1) as llm:
            first_tokens.measure(llm, "cold")
            if model.device.type != "cpu":  # a CPU has no host tier
                first_tokens.measure(llm, "host")
        del llm
        free_gpu_memory()
        empty_page_cache(cache_dir)

    # This has the default device budget. No decode step delays the streams' prefills.
    with open_llm(decode_interval=0) as llm:
        if variant == DEFAULT:
            first_tokens.measure(llm, "disk")
            first_tokens.measure(llm, "device")
        generate = partial(_generate_unstored, llm)
        figures.prefill = measure_prefill(model, generate)
        figures.whole_ms = measure_whole(model, generate)
        for case in model.cases.decode:
            figures.decode[str(case)] = _decode_rate(llm, model.new_prompts(case))
    return figures


def _generate_unstored(llm: LLM, prompts: list[Tokens], new: int) -> None:
    usage = llm.complete(prompts, max_tokens=new, temperature=0, cache_store=False).usage
    assert usage.cached_tokens < len(prompts) * 2, usage  # random prompts may share a first token
    assert usage.completion_tokens == len(prompts) * new, usage


def _decode_rate(llm: LLM, prompts: list[Tokens]) -> float:
    """Return the tokens a second over all streams, from when the last of them has started."""
    clock = StepClock()
    started: set[int] = set()
    stream = llm.complete(
        prompts, stream=True, max_tokens=_LONGEST_REPLY, temperature=0, cache_store=False
    )
    with closing(stream):
        for chunk in stream:
            assert not chunk.finish_reason, "a stream ended before the others were timed"
            started.add(chunk.index)
            if len(started) == len(prompts) and chunk.index == 0:
                clock.put()
                if clock.has_enough:
                    break
    _generate_unstored(llm, [[0]], 1)  # returns once the cancelled streams have left the batch
    return len(prompts) * clock.steps_per_second


class _FirstTokens:
    """Owns the first-token times of one model's turns, and writes their medians to `figures`."""

    def __init__(self, model: Model, figures: Figures) -> None:
        self._model = model
        self._figures = figures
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
            as_planned = (
                set(restored) == {source} and restored[source] >= self._model.cases.deep - 1
            )
        if as_planned:
            self._times[source].append(milliseconds)
            self._figures.first_token_ms[source] = statistics.median(self._times[source])
        else:
            self._figures.misses.append(f"{source}: {milliseconds:.0f} ms, {result.usage.cache}")
