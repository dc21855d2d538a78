import shutil
from dataclasses import replace

import pytest
import torch
from formats import FORMATS, random_matrix, random_weight, width_for
from torch.nn import functional as F

from warmturn.ops import weights
from warmturn.ops.native.arena import Arena
from warmturn.ops.native.linear import PackedMatrix
from warmturn.ops.quantized import Format
from warmturn.ops.rounding import GROUP
from warmturn.ops.weights import Source, Weight

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)


@pytest.fixture
def pack(compiled, monkeypatch):
    monkeypatch.setattr(weights, "_TILE_ELEMENTS", 20_000)
    arena = Arena()
    torch.manual_seed(0)
    return lambda weight, bias=None, **more: PackedMatrix(
        compiled, arena, Weight.of(weight), bias, **more
    )


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def exact_inputs(rows, inputs):
    """Return inputs that no format's arithmetic rounds, in whatever order it takes them."""
    # Nearly every block of 32 has one of the largest magnitude, at these odds.
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x = torch.where(torch.rand(rows, inputs) < 0.6, 127 * torch.randn(rows, inputs).sign(), x)
    x[:, -(inputs % GROUP or 1) :] = 127
    return x * 2.0 ** torch.randint(-8, -5, (rows, 1))


@each_format
def test_products_match_float64(pack, form):
    for outputs, inputs, biased in [(1, 1, False), (77, 64, True), (35, 820, True)]:
        inputs = width_for(form, inputs)
        weight = random_weight(form, outputs, inputs)
        exact = weight.floats()
        bias = torch.randn(outputs) if biased else None
        project = pack(weight, bias)
        x = exact_inputs(201, inputs)
        expected = (x.double() @ exact.double().T + (bias if biased else 0)).float()
        torch.testing.assert_close(project(x), expected, atol=3e-5, rtol=1e-5)
        for dtype in (torch.bfloat16, torch.float16):
            assert project(x[:3].to(dtype)).equal(project(x[:3].to(dtype).float()).to(dtype))
        indices = torch.randint(outputs, (2, 9))
        torch.testing.assert_close(project.rows(indices), exact[indices], atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("form", [f for f in FORMATS.values() if isinstance(f, Format)])
def test_the_largest_products_do_not_overflow(pack, form):
    matrix = random_matrix(form, 2, 256)
    extremes = [0, 2**form.bits - 1] if not form.float8 else [0x7E, 0xFE]
    matrix = replace(matrix, codes=torch.tensor(extremes).byte()[:, None].repeat(1, 256))
    project = pack(Source(None, (2, 256), form, lambda _, rows: matrix[rows]))
    for x in (torch.ones(1, 256), -torch.ones(5, 256), -torch.ones(20, 256)):
        torch.testing.assert_close(project(x), x @ matrix.floats().T, atol=1e-4, rtol=1e-4)


@each_format
def test_a_row_does_not_depend_on_its_batch_or_the_threads(pack, threads, form):
    inputs = width_for(form, 333)
    project = pack(random_weight(form, 70, inputs), torch.randn(70))
    x = torch.randn(29, inputs)
    alone = torch.stack([project(row) for row in x])
    for rows in range(2, 13):
        assert project(x[:rows]).equal(alone[:rows])
    threads(3)
    assert project(x).equal(alone)


@each_format
def test_experts_run_grouped(pack, form):
    stack, biases = random_weight(form, 6, 50, 256), torch.randn(6, 50)
    exact, project = stack.floats().double(), pack(stack, biases)
    for counts in [(0, 1, 0, 0, 0, 1), (40, 0, 1, 13, 2, 7), (0,) * 6]:
        experts = torch.arange(6).repeat_interleave(torch.tensor(counts))
        x = exact_inputs(len(experts), 256)
        expected = (exact[experts] @ x.double()[..., None])[..., 0] + biases[experts]
        torch.testing.assert_close(project.grouped(x, experts), expected.float(), atol=3e-5, rtol=0)


@pytest.mark.parametrize("shuffled", [False, True])
def test_rows_of_any_formats_join_in_any_order(backend, shuffled):
    torch.manual_seed(0)
    names = ["Q4_K", "Q6_K", "GPTQ", "Q4_K", "float32", "GPTQ", "NVFP4", "NVFP4", "FP8 blocks"]
    pieces = [random_weight(FORMATS[name], 2, 37, 256) for name in names]
    order = torch.randperm(37 * len(names)) if shuffled else torch.arange(37 * len(names))
    stack = Weight.concatenate(pieces).take(order)
    exact = torch.cat([piece.floats() for piece in pieces], 1)[:, order]
    x, experts, biases = exact_inputs(5, 256), torch.tensor([0, 0, 1, 1, 1]), torch.randn(2, 333)
    expected = (exact[experts] @ x[..., None])[..., 0] + biases[experts]
    out = backend.experts(stack, biases)(x, experts)
    torch.testing.assert_close(out, expected, atol=3e-5, rtol=0)
    assert backend.weight_bytes == sum(piece.nbytes for piece in pieces)


def test_activations_are_rounded_group_by_group(pack):
    weight = random_weight(FORMATS["int8"], 40, 256)
    x = torch.randn(7, 256)
    x[:, 3], x[:, 64:96] = 1000, 0
    groups = x.view(7, -1, GROUP)
    scales = groups.abs().amax(-1, keepdim=True) / 127
    rounded = ((groups / scales).nan_to_num().round() * scales).flatten(1)
    project = pack(weight)
    torch.testing.assert_close(project(x), F.linear(rounded, weight.floats()), atol=1e-3, rtol=0)
    x[2, 100] = torch.nan
    assert project(x).isnan().all(1).tolist() == [row == 2 for row in range(7)]


@each_format
def test_activations_can_stay_unrounded(pack, form):
    weight = random_weight(form, 35, width_for(form, 300))
    project, x = (
        pack(weight, keeps_inputs=True),
        torch.randn(15, weight.shape[1]).bfloat16().float(),
    )
    torch.testing.assert_close(project(x), x @ weight.floats().T, atol=3e-5, rtol=0)
    assert project(x[3]).equal(project(x)[3])


def test_bad_arguments_are_refused(pack):
    project, x = pack(torch.randn(37, 20)), torch.randn(3, 40)[:, ::2]
    assert project(x).equal(project(x.contiguous()))
    with pytest.raises(ValueError, match="20 inputs"):
        project(torch.zeros(5, 37))
    for index in (-1, 37):
        with pytest.raises(IndexError):
            project.rows(torch.tensor([index]))
        with pytest.raises(IndexError):
            project.grouped(x, torch.tensor([0, 0, index]))
