"""The fused element-wise kernels against torch: on a GPU if there is one, else interpreted."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from warmturn.ops.backend import Backend
from warmturn.ops.blocks import Routing
from warmturn.ops.elementwise import Decay, Norm

pytest.importorskip("triton")
from warmturn.ops.cuda import elementwise_launches
from warmturn.ops.cuda.backend import GpuBackend

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.usefixtures("interpreter")]

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
# On a GPU the sizes are those of published models. In the interpreter they leave tiles part full.
TOKENS, HEADS, DIM, WIDTH, EXPERTS = (301, 32, 128, 5120, 256) if ON_GPU else (9, 4, 24, 1100, 12)
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2}


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def sliced(dtype, *shape):
    """Activations that lie among NaN, with gaps between their tokens."""
    whole = torch.full((TOKENS, 3, *shape), torch.nan, dtype=dtype, device=DEVICE)
    whole[:, 1] = 2 * noise(TOKENS, *shape)
    return whole[:, 1]


def norm(*shape):
    return Norm(1 + noise(*shape) / 4, 1e-2)


def rotate(ops, dtype, pairs, norms):
    q = sliced(dtype, 2 * HEADS, DIM)[:, ::2]  # as in a layer whose gates lie between its heads
    angles = noise(TOKENS, 2 * pairs, dtype=dtype)
    cos, sin = angles.cos()[:, :pairs], angles.sin()[:, :pairs]
    return ops.rotate(q, sliced(dtype, 2, DIM), cos, sin, norms)


def route(ops, dtype, *options):
    distinct = noise(TOKENS, EXPERTS).argsort(1) / 64 - 2
    return ops.route(distinct.to(dtype), Routing(EXPERTS, 3, *options))


def delta(ops, dtype, *decays):
    mixed = noise(TOKENS, HEADS * DIM + HEADS * 8)
    decay = Decay(-noise(HEADS).exp(), 8 * noise(HEADS, *decays))
    logits = sliced(dtype, HEADS), sliced(dtype, HEADS, *decays)
    return ops.delta_inputs(mixed, *logits, decay, (HEADS // 2, DIM))


def mamba(ops, dtype):
    decay = Decay(-noise(HEADS).exp(), noise(HEADS))
    mixed = noise(TOKENS, HEADS * 10 + 4 * DIM)
    return ops.mamba_inputs(mixed, sliced(dtype, HEADS), decay, (2, DIM), (0.1, 2.0))


def gated_norm(ops, dtype, function, gate_first):
    x, gate = sliced(torch.float32, HEADS, DIM), sliced(dtype, HEADS, DIM)
    return ops.gated_norm(x, gate, function, norm(HEADS, DIM), gate_first=gate_first)


CASES = {
    "norm": lambda ops, t: ops.norm(sliced(t, HEADS, DIM), norm(DIM)),
    "norm without a weight": lambda ops, t: ops.norm(sliced(t, 1, WIDTH), Norm(None, 1e-6)),
    "add": lambda ops, t: ops.add_and_norm(sliced(t, 1, WIDTH), sliced(t, 1, WIDTH), norm(WIDTH)),
    "gate, then norm": lambda ops, t: gated_norm(ops, t, "silu", True),
    "norm, then gate": lambda ops, t: gated_norm(ops, t, "sigmoid", False),
    "delta output": lambda ops, t: ops.delta_output(
        noise(TOKENS, HEADS, DIM), sliced(t, HEADS * DIM), norm(DIM)
    ),
    "silu": lambda ops, t: ops.gate(sliced(t, 1, WIDTH), sliced(t, 1, WIDTH), "silu"),
    "gelu": lambda ops, t: ops.gate(sliced(t, HEADS, DIM), sliced(t, HEADS, DIM), "gelu_tanh"),
    "shared expert": lambda ops, t: ops.gate(
        sliced(t, 1, WIDTH), sliced(t, 1, 1), "sigmoid", sliced(t, 1, WIDTH)
    ),
    "rotation": lambda ops, t: rotate(ops, t, DIM // 2, None),
    "norms and a partial rotation": lambda ops, t: rotate(ops, t, DIM // 8, (norm(DIM), norm(DIM))),
    "softmax router": lambda ops, t: route(ops, t, False, False),
    "grouped router": lambda ops, t: route(ops, t, True, True, 1.5, noise(EXPERTS) / 4, 4, 2),
    "delta": delta,
    "delta by channel": lambda ops, t: delta(ops, t, DIM),
    "mamba": mamba,
}


# The interpreter is slow, so in bfloat16 it runs only the kernels that round on the way.
IN_BFLOAT16 = CASES if ON_GPU else ["add", "delta output", "softmax router"]


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, torch.float32) for case in CASES] + [(case, torch.bfloat16) for case in IN_BFLOAT16],
    ids=str,
)
def test_a_kernel_equals_torch(case, dtype):
    backend = GpuBackend()
    results = []
    for ops in (backend.elementwise, Backend().elementwise):
        torch.manual_seed(0)
        results.append([x for x in tree_leaves(CASES[case](ops, dtype)) if x is not None])
    assert list(backend.chosen_kernels().values()) == [{"Triton"}]
    torch.testing.assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("uses_sigmoid", [False, True])
def test_a_padding_row_of_nan_gets_experts_that_exist_and_spoils_no_other_row(uses_sigmoid):
    ops = GpuBackend().elementwise
    routing = Routing(12, 3, uses_sigmoid, True, groups=3, top_groups=2)
    logits = noise(3, 12)
    clean = ops.route(logits, routing)
    logits[1] = torch.nan
    weights, chosen = ops.route(logits, routing)
    assert len(set(chosen[1].tolist()) & set(range(12))) == 3
    assert weights[1].isnan().all()
    torch.testing.assert_close((weights[::2], chosen[::2]), (clean[0][::2], clean[1][::2]))


def test_a_wrong_kernel_falls_back_with_a_line(monkeypatch, caplog):
    monkeypatch.setattr(elementwise_launches, "_by_head", lambda x: (x, x[0].numel(), x.shape[2]))
    x, by = sliced(torch.float32, HEADS, DIM), norm(DIM)
    assert GpuBackend().elementwise.norm(x, by).equal(Backend().elementwise.norm(x, by))
    assert "norms falls back to torch: Triton is wrong" in caplog.text
