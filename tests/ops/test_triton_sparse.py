"""Our Triton sparse attention: on a GPU if there is one, or else in the interpreter."""

import pytest
import sparse_steps
import torch
from attending import DEVICE, TOLERANCES, Layer, Sequence, Step
from sparse_steps import best_positions, index_scores

from warmturn.ops.backend import Backend

pytest.importorskip("triton")
from warmturn.ops.cuda import sparse as trials
from warmturn.ops.cuda import sparse_triton
from warmturn.ops.cuda.backend import GpuBackend

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.usefixtures("interpreter")]

INDEX = (0, "latent")
MIXED = [Sequence(140, 1, window_start=70), Sequence(0, 2), Sequence(30, 2, full_kept=31)]


@pytest.mark.parametrize(("stride", "count"), [(1, 40), (4, 7)])
def test_the_best_positions_are_chosen_and_the_earlier_of_equals(stride, count, monkeypatch):
    monkeypatch.setattr(sparse_triton, "_CHOICE_BLOCK", 64 if stride == 1 else 16)
    monkeypatch.setattr(sparse_triton, "_MOST_RANKS", 300 // stride)
    backend = GpuBackend(checks=False)
    step = Step(Layer(3, dim=4, latent=True, page=8), MIXED, seed=stride)
    sparse_steps.store(backend, step)
    step.memory.tensors[INDEX].round_()  # so that every sum is exact, and most are equal
    q, weights = step.q.round_(), step.q[..., 0]
    chosen = backend.choose_positions(step.batch, INDEX, q, weights, count=count, stride=stride)
    scores = index_scores(step, weights, stride)
    assert chosen.tolist() == [best_positions(row, count) for row in scores]


@pytest.mark.parametrize(
    ("layer", "count"),
    [
        (Layer(20, dim=80, latent=True, dtype=torch.float16), 130),
        (Layer(4, 2, 80, columns=(1, 0), page=4), 9),
        (Layer(2, dim=21, latent=True, narrow="fp8", window=1, page=8), 70),
    ],
)
def test_attention_is_over_the_chosen_positions(layer, count):
    backend = GpuBackend(checks=False)
    sequences = MIXED[::-1]
    step, in_torch = (Step(layer, sequences) for _ in range(2))
    sparse_steps.store(backend, step)
    sparse_steps.store(Backend(), in_torch)
    assert torch.equal(step.pool.by_page, in_torch.pool.by_page)
    chosen = sparse_steps.random_choice(step, count, seed=0)
    attended = sparse_steps.attend(backend, step, chosen, scale=0.3)
    expected = sparse_steps.attention_over(step, chosen, scale=0.3)
    tolerance = TOLERANCES[layer.dtype]
    torch.testing.assert_close(tuple(attended), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_kernel_is_used_only_if_it_passes_its_trial(is_broken, monkeypatch):
    if DEVICE.type == "cpu":  # the interpreter would take long over the prefills
        monkeypatch.setattr(trials, "_TRIAL_KINDS", trials._TRIAL_KINDS[:1])
    if is_broken:
        right = sparse_triton._queries
        halved = torch.tensor([2, 1], device=DEVICE)  # each query sees half of its history
        monkeypatch.setattr(sparse_triton, "_queries", lambda *given: right(*given) // halved)
    backend = GpuBackend()
    step = Step(Layer(2, dim=8, latent=True), [Sequence(9, 1)])
    sparse_steps.store(backend, step)
    chosen = backend.choose_positions(step.batch, INDEX, step.q, step.q[..., 0], count=4)
    assert sparse_steps.attend(backend, step, chosen, scale=1).out.isfinite().all()
    name = "torch" if is_broken else "Triton"
    assert backend.chosen_kernels() == {
        "storing rows": {"Triton"},
        "sparse index": {name},
        "sparse attention": {name},
    }
