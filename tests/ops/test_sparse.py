from dataclasses import replace

import pytest
import sparse_steps
import torch
from attending import TOLERANCES, Layer, Sequence, Step
from parameters import slow
from sparse_steps import best_positions, index_scores, random_step

from warmturn.core.layout import Layout
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.ops.native.backend import NativeBackend
from warmturn.ops.reference import sparse

INDEX = (0, "latent")
LAYERS = {
    "latent": Layer(5, dim=24, latent=True, page=4),
    "keys and values": Layer(6, 2, 10, columns=(1, 0)),
    "window": Layer(4, 1, 16, window=1, page=8),
    "bfloat16": Layer(40, dim=72, latent=True, dtype=torch.bfloat16),
    "float16": Layer(4, 2, 16, dtype=torch.float16),
    "int8": Layer(3, dim=72, latent=True, narrow="int8"),
    "fp8": Layer(4, 2, 24, narrow="fp8"),
}
INDEXES = [name for name, layer in LAYERS.items() if layer.latent]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(sparse, "KEY_TILE", 50)
    monkeypatch.setattr(sparse, "_TILE_ELEMENTS", 2000)


@pytest.mark.parametrize("name", LAYERS)
def test_rows_are_stored_as_dense_attention_stores_them(backend, name):
    own, dense = (random_step(LAYERS[name], seed=1) for _ in range(2))
    sparse_steps.store(backend, own)
    dense.attend(Backend())
    assert torch.equal(own.pool.by_page, dense.pool.by_page)


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.parametrize(("count", "stride", "longest"), [(8, 1, 90), (5, 4, 90), (300, 1, 700)])
def test_the_best_positions_are_chosen(backend, name, count, stride, longest):
    step = random_step(LAYERS[name], seed=count, longest=longest)
    sparse_steps.store(backend, step)
    weights = torch.randn(step.q.shape[:2], generator=torch.Generator().manual_seed(0))
    chosen = backend.choose_positions(
        step.batch, INDEX, step.q, weights, count=count, stride=stride
    )
    for row, scores in zip(chosen.tolist(), index_scores(step, weights, stride), strict=True):
        expected = best_positions(scores, count)
        assert row == sorted(set(row) - {-1}) + [-1] * expected.count(-1)
        # Only a position within rounding of the cut may fall on its other side.
        disputed = [scores[position] for position in set(row) ^ set(expected)]
        assert not disputed or 0 < max(disputed) - min(disputed) < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_of_equal_scores_the_earlier_position_wins(backend, seed):
    step = random_step(Layer(2, dim=4, latent=True), seed, longest=600)
    sparse_steps.store(backend, step)
    # Small whole numbers make every sum exact, and most of them equal. Zeros have both signs.
    step.memory.tensors[INDEX].round_()
    step.q.round_()
    weights = torch.randn(step.q.shape[:2], generator=torch.Generator().manual_seed(seed)).round()
    chosen = backend.choose_positions(step.batch, INDEX, step.q, weights, count=40)
    assert chosen.tolist() == [best_positions(row, 40) for row in index_scores(step, weights, 1)]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("count", "longest"), [(8, 90), pytest.param(300, 400, marks=pytest.mark.slow)]
)
def test_attention_is_over_the_chosen_positions(backend, name, count, longest):
    layer = LAYERS[name]
    step = random_step(layer, seed=count, longest=longest)
    sparse_steps.store(backend, step)
    chosen = sparse_steps.random_choice(step, count, seed=0)
    scale = 3 * layer.dim**-0.5
    attended = sparse_steps.attend(backend, step, chosen, scale)
    expected = sparse_steps.attention_over(step, chosen, scale)
    tolerance = 2e-3 if layer.narrow == "int8" else TOLERANCES[layer.dtype]
    torch.testing.assert_close(tuple(attended), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("narrow", ["auto", "fp8"])
@pytest.mark.parametrize(("indexers", "most_waste"), [(78, 0), (21, 0.02)])
def test_index_keys_share_rows_with_the_latents(narrow, indexers, most_waste):
    parts = [Part(layer, "latent", StateClass.FULL, (1, 576), "bfloat16") for layer in range(78)]
    parts += [Part(i, "index", StateClass.FULL, (1, 128), "bfloat16") for i in range(indexers)]
    spec = StateSpec(tuple(parts)).narrowed(narrow)
    held = Layout(spec).token_bytes[StateClass.FULL]
    assert held <= spec.nbytes(StateClass.FULL) * (1 + most_waste)


@pytest.mark.parametrize(
    "layer",
    [
        Layer(5, dim=20, latent=True, dtype=torch.bfloat16),
        *slow(Layer(70, dim=8, latent=True, page=5), Layer(3, dim=40, latent=True, narrow="int8")),
    ],
)
def test_the_c_kernels_give_the_same_bits_however_a_sequence_is_cut(compiled, layer):
    backend = NativeBackend(layer.dtype, compiled)
    # It has more scores than the kernel holds at once.
    whole = Step(layer, [Sequence(4000, 1200)], device=sparse_steps.CPU)
    sparse_steps.store(backend, whole)
    weights = torch.randn(whole.q.shape[:2], generator=torch.Generator().manual_seed(0))

    def run(*cuts):
        (span,) = whole.spans
        spans = [replace(span, start=span.start + a, tokens=span.tokens[a:b]) for a, b in cuts]
        rows = torch.cat([torch.arange(*cut) for cut in cuts])
        batch, q = Batch(spans, whole.memory, whole.device), whole.q[rows]
        chosen = backend.choose_positions(batch, INDEX, q, weights[rows], count=270)
        return rows, chosen, *backend.sparse_attention(batch, INDEX, INDEX, q, chosen, scale=0.3)

    _, *expected = run((0, 1200))
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        pieces = [run((1199, 1200)), run((0, 1), (950, 953)), run((900, 1010), (7, 8))]
    finally:
        torch.set_num_threads(threads)
    for rows, *found in pieces:
        for own, right in zip(found, expected, strict=True):
            assert torch.equal(own, right[rows])
