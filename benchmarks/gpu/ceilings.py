"""Measures what the device can do, and works out what a model could do there at best."""

from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.common.stepped import empty_page_cache
from benchmarks.gpu.models import Case, Model
from benchmarks.gpu.report import Figures
from benchmarks.gpu.timing import median_seconds, seconds_for
from warmturn.core.spec import StateClass

_SAMPLES = 11
_WEIGHT_BYTES = torch.bfloat16.itemsize


class Ceilings(NamedTuple):
    operations: float  # a second, in a large bfloat16 product
    # Bytes a second: within the device's memory, from pinned RAM, and from the disk.
    memory: float
    link: float
    disk: float

    def __str__(self) -> str:
        return (
            f"Ceilings: {self.operations / 1e12:.3g} TFLOP/s in bfloat16, and "
            f"{self.memory / 1e9:,.0f} GB/s in memory, {self.link / 1e9:.3g} from pinned RAM and "
            f"{self.disk / 1e9:.3g} from disk"
        )


def measure_ceilings(folder: Path, device: torch.device) -> Ceilings:
    is_gpu = device.type != "cpu"
    size = 8192 if is_gpu else 128
    nbytes = 2**30 if is_gpu else 2**24
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    source = torch.randint(256, (nbytes,), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    pinned = torch.empty(nbytes, dtype=torch.uint8, pin_memory=is_gpu).copy_(source)
    path = folder / "ceiling.state"
    pinned.numpy().tofile(path)
    empty_page_cache(folder)
    with path.open("rb", buffering=0) as file:
        disk_seconds = seconds_for(lambda: file.readinto(pinned.numpy().data))
    path.unlink()
    return Ceilings(
        operations=2 * size**3 / median_seconds(lambda: matrix @ matrix, _SAMPLES),
        memory=2 * nbytes / median_seconds(lambda: target.copy_(source), _SAMPLES),
        link=nbytes / median_seconds(lambda: target.copy_(pinned), _SAMPLES),
        disk=nbytes / disk_seconds,
    )


def best_possible(model: Model, ceilings: Ceilings) -> Figures:
    """Return what the ceilings allow, if prefill only multiplied and the rest only moved bytes."""
    cases, figures = model.cases, Figures()

    def prefill_seconds(case: Case) -> float:
        return _prefill_operations(model, case) / ceilings.operations

    def step_seconds(case: Case) -> float:
        return _decode_bytes(model, case) / ceilings.memory

    for case in cases.prefill:
        figures.prefill[str(case)] = case.streams * case.depth / prefill_seconds(case)
    for case in cases.decode:
        figures.decode[str(case)] = case.streams / step_seconds(case)
    for case in cases.whole:
        seconds = prefill_seconds(case) + (cases.reply - 1) * step_seconds(case)
        figures.whole_ms[str(case)] = 1000 * seconds
    deep = Case(1, cases.deep)
    state_bytes = model.state_bytes(cases.deep)
    figures.first_token_ms = {
        "cold": 1000 * prefill_seconds(deep),
        "host": 1000 * (step_seconds(deep) + state_bytes / ceilings.link),
        "disk": 1000 * (step_seconds(deep) + state_bytes / ceilings.disk),
        "device": 1000 * step_seconds(deep),
    }
    return figures


def _parameters_read(model: Model, tokens: int) -> float:
    """Return the parameters that so many tokens use, if they choose their experts at random."""
    dense = model.parameters - model.expert_parameters
    if not model.expert_parameters:
        return dense
    unchosen = 1 - model.config.num_experts_per_tok / model.config.num_experts
    return float(dense + model.expert_parameters * (1 - unchosen**tokens))


def _prefill_operations(model: Model, case: Case) -> float:
    config = model.config
    in_layers = _parameters_read(model, 1) - config.vocab_size * config.hidden_size
    full_layers = config.layer_types.count("full_attention")
    attention_width = full_layers * config.num_attention_heads * config.head_dim
    # A token attends to half of the prompt on average, in two products.
    per_token = 2 * in_layers + 2 * case.depth * attention_width
    return float(case.streams * case.depth * per_token)


def _decode_bytes(model: Model, case: Case) -> float:
    written = model.spec.nbytes(StateClass.RECURRENT)  # besides being read
    per_stream = model.state_bytes(case.depth) + written
    return _parameters_read(model, case.streams) * _WEIGHT_BYTES + case.streams * per_stream
