"""Measures transformers' `generate`, which keeps no state between calls."""

from typing import Any

import torch

from benchmarks.gpu.engine import measure_prefill, measure_whole
from benchmarks.gpu.models import Case, Model, Tokens
from benchmarks.gpu.report import Figures
from benchmarks.gpu.timing import MOST_STEPS, WARM_STEPS, StepClock


@torch.inference_mode()
def measure_transformers(model: Model, peer: Any) -> Figures:
    def generate(prompts: list[Tokens], new: int, clock: StepClock | None = None) -> None:
        ids = torch.tensor(prompts, device=model.device)
        mask = torch.ones_like(ids)
        peer.generate(ids, attention_mask=mask, max_new_tokens=new, do_sample=False, streamer=clock)

    figures = Figures(measure_prefill(model, generate), whole_ms=measure_whole(model, generate))
    deep = Case(1, model.cases.deep)
    figures.first_token_ms["cold"] = 1000 * deep.depth / figures.prefill[str(deep)]
    for case in model.cases.decode:
        clock = StepClock()
        generate(model.new_prompts(case), WARM_STEPS + MOST_STEPS, clock)
        figures.decode[str(case)] = case.streams * clock.steps_per_second
    return figures
