"""Measures the most that torch's kernels get from this machine, and what a token needs of it."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import prod
from pathlib import Path

import torch
from safetensors import safe_open

from warmturn.core.spec import StateClass
from warmturn.models import read_spec

ROWS = 512
SIZE = 2048
TRIAL_SECONDS = 2

Work = Callable[[], object]


def ceilings() -> dict[str, float]:
    """Return the operations a second in each type, and the bytes read a second."""
    rates = {}
    for name in ("float32", "bfloat16", "int8"):
        fastest = min(map(_best_seconds, _products(getattr(torch, name))))
        rates[name] = 2 * ROWS * SIZE**2 / fastest
    data = torch.ones(1 << 16, 4096)  # 1 GiB, far more than the CPU's caches hold
    rates["read"] = data.nbytes / min(
        _best_seconds(data.sum), _best_seconds(lambda: data @ data[0])
    )
    return rates


def _products(dtype: torch.dtype) -> list[Work]:
    """Return each way that torch has to compute one large product in this type."""
    x = (torch.randn(ROWS, SIZE) * 20).to(dtype)
    weight = (torch.randn(SIZE, SIZE) * 20).to(dtype)
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    ways: list[Work] = [lambda: multiply(x, weight.T)]
    with suppress(RuntimeError, AttributeError):  # oneDNN is missing, or lacks the type
        product = _onednn_product(x, weight)
        product()
        ways.append(product)
    return ways


def _onednn_product(x: torch.Tensor, weight: torch.Tensor) -> Work:
    no_activation: tuple[object, ...] = ("none", [], "")
    if x.dtype != torch.int8:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS)
        return partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, *no_activation)
    packed = torch.ops.onednn.qlinear_prepack(weight, [ROWS, SIZE])
    # The inputs, the weights and the output each come with a scale and a zero point.
    inputs = (x.view(torch.uint8), 1.0, 0)
    weights = (packed, torch.ones(SIZE), torch.zeros(SIZE, dtype=torch.int64))
    output = (1.0, 0, torch.float32)
    product = torch.ops.onednn.qlinear_pointwise
    return partial(product, *inputs, *weights, None, *output, *no_activation)


def _best_seconds(work: Work) -> float:
    best = float("inf")
    end = time.perf_counter() + TRIAL_SECONDS
    while (start := time.perf_counter()) < end:
        work()
        best = min(best, time.perf_counter() - start)
    return best


def demands(model: Path) -> dict[str, int]:
    """Return how many weights a token meets in a dense text model, and how much state it reads."""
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
