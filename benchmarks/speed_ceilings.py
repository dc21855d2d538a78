"""The most that torch's kernels get from this machine, and what a token asks of it."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from math import prod
from pathlib import Path

import torch
from safetensors import safe_open

from warmturn.core.spec import StateClass
from warmturn.models import read_spec

ROWS, SIZE = 512, 2048


def ceilings() -> dict[str, float]:
    """Operations a second in each type, and bytes read a second."""
    found = {}
    for name in ("float32", "bfloat16", "int8"):
        found[name] = 2 * ROWS * SIZE**2 / min(map(_seconds, _products(getattr(torch, name))))
    data = torch.ones(1 << 16, 4096)  # 1 GiB, far more than the caches hold
    reads = [data.sum, lambda: data @ data[0]]
    return found | {"read": data.nbytes / min(map(_seconds, reads))}


def _products(dtype: torch.dtype) -> list[Callable[[], object]]:
    x, weight = ((torch.randn(rows, SIZE) * 20).to(dtype) for rows in (ROWS, SIZE))
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    ways = [lambda: multiply(x, weight.T)]
    with suppress(RuntimeError, AttributeError):  # oneDNN is missing, or lacks the type
        if dtype == torch.int8:
            packed = torch.ops.onednn.qlinear_prepack(weight, [ROWS, SIZE])
            scales, zeros = torch.ones(SIZE), torch.zeros(SIZE, dtype=torch.int64)
            given = (x.view(torch.uint8), 1.0, 0, packed, scales, zeros, None, 1.0, 0)
            given += (torch.float32, "none", [], "")
            linear = torch.ops.onednn.qlinear_pointwise
        else:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS)
            given = (x, packed, None, "none", [], "")
            linear = torch.ops.mkldnn._linear_pointwise
        linear(*given)
        ways.append(lambda: linear(*given))
    return ways


def _seconds(work: Callable[[], object]) -> float:
    best, end = float("inf"), time.perf_counter() + 2
    while (start := time.perf_counter()) < end:
        work()
        best = min(best, time.perf_counter() - start)
    return best


def demands(model: Path) -> dict[str, int]:
    """Of a dense text model: the weights that a token meets, and the state that it reads."""
    config = json.loads((model / "config.json").read_text())
    config = config.get("text_config", config)
    body = 0
    for file in model.glob("*.safetensors"):
        with safe_open(file, "pt") as weights:
            names = [name for name in weights.offset_keys() if ".layers." in name]
            names = [name for name in names if not name.startswith("mtp.")]
            body += sum(prod(weights.get_slice(name).get_shape()) for name in names)
    spec = read_spec(str(model))
    kv = sum(prod(part.shape) for part in spec.of(StateClass.FULL))
    return {
        "body": body,
        "head": config["vocab_size"] * config["hidden_size"],
        "products_per_key": kv * config["num_attention_heads"] // config["num_key_value_heads"],
        "bytes_per_key": spec.nbytes(StateClass.FULL),
        "state_bytes": spec.nbytes(StateClass.RECURRENT),
    }
