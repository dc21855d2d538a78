"""The interpreter accepts code that the compiler refuses, so compile for an H100 as well."""

import os
import subprocess
import sys

import narrow
import numpy as np
import pytest
import torch

from warmturn.core.step import Span
from warmturn.ops.batch import Batch
from warmturn.ops.memory import Memory
from warmturn.ops.reference.recurrent import Gates

triton = pytest.importorskip("triton")
SHARED_MEMORY = 99 * 1024  # the least that a block may have, from Ampere on


def compile_only(kernel, grid, arguments, num_stages=3, **shapes):
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    given = dict(zip(kernel.arg_names, arguments, strict=False))
    constants = shapes | {name: None for name, value in given.items() if value is None}
    types = {n: "constexpr" if n in constants else mangle_type(given[n]) for n in kernel.arg_names}
    # As at a real launch, which is what lets loads be vectorised and staged in shared memory.
    aligned = {
        (place,): [["tt.divisibility", 16]]
        for place, (name, value) in enumerate(given.items())
        if isinstance(value, torch.Tensor) or (name.endswith("stride") and value % 16 == 0)
    }
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, types, constants, aligned),
        target=GPUTarget("cuda", 90, 32),
        options={"num_stages": num_stages},
    )
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY, compiled.metadata.shared
    print(kernel.__name__)


def compile_all():
    """At Qwen3.5's shapes, in bfloat16."""
    from warmturn.ops.cuda import backend

    backend._launch = compile_only
    kernels, table = backend.TritonBackend(), np.zeros((2, 1), np.int64)
    pools = {(0, name): torch.empty(64, 2, 256, dtype=torch.bfloat16) for name in "kv"}
    int8, fp8 = (narrow.poisoned_pool(kind, (2, 256), 32, 2).tensors for kind in narrow.KINDS)
    decode, prefill = (1, {"window": 128, "sinks": torch.empty(8)}), (40, {})
    cases = [(pools, decode), (pools, prefill), (int8, decode), (fp8, prefill)]
    for tensors, (count, options) in cases:
        memory = Memory(32, tensors, dict.fromkeys(tensors, 0))
        span = Span(0, np.zeros(count, np.int32), 1, 0, table, table, 0)
        batch = Batch([span], memory, torch.device("cpu"))
        qkv = (torch.empty(count, heads, 256, dtype=torch.bfloat16) for heads in (8, 2, 2))
        kernels.attention(batch, 0, *qkv, scale=0.1, **options)
    x = torch.empty(40, 6144, dtype=torch.bfloat16)
    kernels.conv(batch, torch.empty(1, 3, 6144), x, torch.empty(4, 6144), None)
    x = torch.empty(40, 16, 128)
    kernels.scan(batch, torch.empty(1, 16, 128, 128), x, x, x, Gates(x[..., 0], x[..., 0]))


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_90(tmp_path):
    """In a process of its own, since the interpreter alters Triton's modules."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = {"write_pages", "attend", "merge_splits", "convolve", "linear_scan"}
    assert set(done.stdout.split()) == kernels | {"write_narrow_pages"}


if __name__ == "__main__":
    compile_all()
