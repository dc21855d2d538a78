"""Times a decode on GLM-5's layout at two depths, beside the same layout with dense attention.

    python -m benchmarks.sparse

The widths, the heads, the index and the top k are the published ones. So that it fits in memory,
the model has two layers, which store only the eight experts that a token uses, and a small
vocabulary. A token thus reads the weights of two real layers. The weights are random, and so is the
history's state, which is written to scattered pages in place of a prefill. It needs 2 GiB of disk
and 3 GiB of memory.
"""

import gc
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.common.cli import argument_parser, table_head, table_row
from warmturn.core.layout import Layout
from warmturn.core.step import Span
from warmturn.models import Model, load_model
from warmturn.ops.memory import Memory
from warmturn.store.device_pool import DevicePool

DEPTHS = (4_000, 32_000)
WARM_UP_STEPS = 3
LAYOUT: dict[str, Any] = {
    "hidden_size": 6144,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 202752,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "dtype": "bfloat16",
    # These are cut down.
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "n_routed_experts": 8,
    "vocab_size": 1024,
}
INDEX: dict[str, Any] = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048}


def write_models(root: Path) -> dict[str, Path]:
    """Write both models, which share all weights but the indexers', and return their folders."""
    sparse, dense = root / "sparse", root / "dense"
    config = transformers.GlmMoeDsaConfig(**LAYOUT, **INDEX)
    config.save_pretrained(sparse)
    transformers.DeepseekV3Config(**LAYOUT).save_pretrained(dense)
    with torch.device("meta"):
        slots = transformers.GlmMoeDsaForCausalLM(config).state_dict()
    files: dict[Path, dict[str, str]] = {sparse: {}, dense: {}}
    for name, slot in slots.items():
        weight = torch.ones(slot.shape, dtype=torch.bfloat16)
        if slot.ndim > 1:
            weight.uniform_(-1, 1).mul_((3 / slot.shape[-1]) ** 0.5)
        file = files[sparse][name] = f"{name}.safetensors"
        save_file({name: weight}, sparse / file)
        if ".indexer." not in name:
            (dense / file).hardlink_to(sparse / file)
            files[dense][name] = file
    for folder, by_name in files.items():
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": by_name}))
    return {"Sparse": sparse, "Dense": dense}


def decode_seconds(model: Model, steps: int) -> list[float]:
    """Return the median time of a decode at each depth. The depths take turns."""
    layout = Layout(model.spec)
    pages = layout.blocks(max(DEPTHS) + WARM_UP_STEPS + steps)
    pool = DevicePool(layout, pages, 0, model.device)
    for part in pool.tensors.values():
        part.copy_(torch.randn(part.shape))
    memory = Memory(layout.page_tokens, pool.tensors, pool.columns)
    rng = np.random.default_rng(0)
    table = rng.permutation(pages)[:, None]
    seconds: dict[int, list[float]] = {depth: [] for depth in DEPTHS}
    for step in range(WARM_UP_STEPS + steps):
        for depth in DEPTHS:
            token = rng.integers(model.vocab_size, size=1, dtype=np.int32)
            position = depth + step
            full = table[: layout.blocks(position + 1)]
            span = Span(position, token, 1, 0, full, table[:0], position)
            started = time.perf_counter()
            logits = model.forward([span], memory).cpu()
            seconds[depth].append(time.perf_counter() - started)
            assert logits.isfinite().all()
    return [statistics.median(times[WARM_UP_STEPS:]) for times in seconds.values()]


def main() -> None:
    parser = argument_parser(__doc__)
    types = ("bfloat16", "int8", "int4")
    parser.add_argument("--weights", nargs="+", choices=types, default=types)
    parser.add_argument("--steps", type=int, default=30, help="timed decodes at each depth")
    given = parser.parse_args()
    torch.manual_seed(0)
    rates = [f"Tokens/s at {depth:,}" for depth in DEPTHS]
    print(table_head(["Weights", "Attention", *rates, "Rate kept"]))
    with tempfile.TemporaryDirectory() as root:
        folders = write_models(Path(root))
        for weights in given.weights:
            for attention, folder in folders.items():
                model = load_model(folder, quantization=None if weights == "bfloat16" else weights)
                shallow, deep = decode_seconds(model, given.steps)
                cells = [f"{1 / shallow:.1f}", f"{1 / deep:.1f}", f"{shallow / deep:.0%}"]
                print(table_row([weights, attention, *cells]), flush=True)
                del model
                gc.collect()


if __name__ == "__main__":
    main()
