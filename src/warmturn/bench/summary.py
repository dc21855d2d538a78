"""The figures of a replay. Failed requests count as failures, and in nothing else."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from warmturn.bench.replay import Replay
from warmturn.bench.workload import ancestry

Json = dict[str, Any]


def summarise(replay: Replay) -> Json:
    workload = replay.workload
    served = [index for index in sorted(replay.samples) if not replay.samples[index].error]
    turns, samples = [workload.turns[i] for i in served], [replay.samples[i] for i in served]
    total, reusable = 0, 0.0
    for turn, sample, kin in zip(turns, samples, ancestry(turns), strict=True):
        tokens = sample.prompt_tokens or turn.length * workload.unit
        total += tokens
        # Every server computes a prompt's last token, for its logits.
        reusable += min(tokens - 1, tokens * kin.shared / turn.length)
    counts = [sample.cached_tokens for sample in samples if sample.cached_tokens is not None]
    cached = sum(counts) if counts else None
    return {
        "trace": workload.name,
        "model": replay.model,
        "salt": workload.salt,
        "seconds": replay.seconds,
        "requests": len(samples),
        "failed": len(replay.samples) - len(samples),
        "skipped": workload.skipped,
        "unsent": len(workload.turns) - len(replay.samples),
        "errors": _errors([sample.error for sample in replay.samples.values() if sample.error]),
        "prompt_tokens": total,
        "cached_tokens": cached,
        "reply_tokens": sum(sample.reply_tokens or len(sample.gaps) + 1 for sample in samples),
        "hit_rate": None if cached is None else cached / total,
        "ceiling": reusable / total if total else None,
        "ttft_seconds": _spread([sample.first_token or 0 for sample in samples]),
        "inter_token_seconds": _spread([gap for sample in samples for gap in sample.gaps]),
        "delay_seconds": _spread([sample.delay for sample in samples]),
    }


def headline(figures: Json) -> list[str]:
    others = {"failed": "failed", "skipped": "over --max-prompt", "unsent": "interrupted"}
    rest = "".join(f", {figures[name]:,} {text}" for name, text in others.items() if figures[name])
    lines = [
        f"{figures['trace']} on {figures['model']!a}, salt {figures['salt']}",
        f"{figures['requests']:,} requests served in {figures['seconds']:,.1f} s{rest}",
        *(f"  {count:,} like this: {error}" for error, count in figures["errors"].items()),
    ]
    hit, ceiling = figures["hit_rate"], figures["ceiling"]
    if ceiling is None:
        return lines
    lines.append(
        f"{figures['prompt_tokens']:,} prompt and {figures['reply_tokens']:,} reply tokens"
    )
    if hit is None:
        unknown = "unknown, since the server reports no cached tokens"
        return [*lines, f"Cross-turn hit rate: {unknown}. The ceiling is {ceiling:.1%}"]
    return [*lines, f"Cross-turn hit rate: {hit:.1%}, against a ceiling of {ceiling:.1%}"]


def timings(figures: Json) -> list[list[str]]:
    names = {"ttft": "First token", "inter_token": "Between tokens", "delay": "Sent late by"}
    return [
        [title, *(f"{1000 * seconds:,.1f}" for seconds in spread.values())]
        for name, title in names.items()
        if (spread := figures[f"{name}_seconds"])
    ]


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    percentiles = {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}
    return {"mean": float(np.mean(values)), **percentiles}


def _errors(errors: list[str]) -> dict[str, int]:
    """An example of each of the commonest kinds. Errors that differ in numbers are one kind."""
    kinds = [error[:9] + re.sub(r"\d+", "", error[9:]) for error in errors]  # past the status
    examples = dict(zip(kinds, errors, strict=True))
    return {examples[kind]: count for kind, count in Counter(kinds).most_common(10)}
