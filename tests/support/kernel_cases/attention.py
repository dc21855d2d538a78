import narrow
import numpy as np
import torch

from warmturn.core.step import Span
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory


def launch_all(backend, published):
    dim = 256 if published else 32
    table = np.zeros((2, 1), np.int64)
    pools = {(0, name): torch.empty(64, 2, dim, dtype=torch.bfloat16) for name in "kv"}
    int8, fp8 = (narrow.poisoned_pool(kind, (2, dim), 32, 2).tensors for kind in narrow.KINDS)
    decode, prefill = (1, {"window": 128, "sinks": torch.empty(8)}), (40, {})
    cases = [(pools, prefill), (fp8, decode)]
    if published:
        cases += [(pools, decode), (int8, decode), (fp8, prefill)]
    for tensors, (count, options) in cases:
        memory = Memory(32, tensors, dict.fromkeys(tensors, 0))
        span = Span(0, np.zeros(count, np.int32), 1, 0, table, table, 0)
        batch = Batch([span], memory, torch.device("cpu"))
        qkv = (torch.empty(count, heads, dim, dtype=torch.bfloat16) for heads in (8, 2, 2))
        backend.attention(batch, 0, *qkv, scale=0.1, **options)
