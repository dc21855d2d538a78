import shutil

import pytest
import torch
from torch.nn import functional as F

from warmturn.ops.backend import Backend
from warmturn.ops.native.linear import Arena, PackedMatrix
from warmturn.ops.reference.quantized import GROUP, quantize

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

FORMATS = [torch.float32, torch.bfloat16, torch.float16, 8, 4]


@pytest.fixture
def pack(compiled):
    arena = Arena()
    torch.manual_seed(0)
    return lambda weights, bias=None: PackedMatrix(compiled, arena, weights, bias)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def weights_in(form, outputs, inputs):
    """Return a weight to pack, and its exact values. It is transposed, like gpt-oss's experts."""
    weight = (torch.randn(inputs, outputs) / inputs**0.5).T
    if form in (8, 4):
        narrow = quantize(weight, form)
        return narrow, narrow.floats().double()
    return weight.to(form), weight.to(form).double()


def inputs_for(form, rows, inputs):
    """Return inputs that a format's arithmetic takes without rounding."""
    if form not in (8, 4):
        return torch.randn(rows, inputs).bfloat16().float()
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x[:, ::GROUP] = 127 * torch.randn_like(x[:, ::GROUP]).sign()
    scales = 2.0 ** torch.randint(-8, -5, (rows, -(-inputs // GROUP)))
    return x * scales.repeat_interleave(GROUP, 1)[:, :inputs]


@pytest.mark.parametrize("form", FORMATS)
def test_products_match_float64(pack, threads, form):
    threads(3)
    for outputs, inputs, biased in [
        (1, 1, False),
        (77, 45, True),
        (64, 96, False),
        (35, 1500, True),
    ]:
        weight, exact = weights_in(form, outputs, inputs)
        bias = torch.randn(outputs) if biased else None
        project = pack([weight], bias)
        for rows in [*range(15), 301]:
            x = inputs_for(form, rows, inputs)
            expected = (x.double() @ exact.T + (bias if biased else 0)).float()
            out = project(x)
            torch.testing.assert_close(out, expected, atol=2e-5, rtol=1e-5)
            for dtype in (torch.bfloat16, torch.float16):
                assert project(x.to(dtype)).equal(project(x.to(dtype).float()).to(dtype))
        indices = torch.randint(outputs, (2, 9))
        assert project.rows(indices).equal(exact[indices].to(weight.dtype))


@pytest.mark.parametrize("form", FORMATS)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(pack, threads, form):
    project, x = pack([weights_in(form, 200, 333)[0]]), torch.randn(29, 333)
    alone = torch.stack([project(row) for row in x])
    threads(3)
    for rows in (*range(2, 13), 29):
        assert project(x[:rows]).equal(alone[:rows])


@pytest.mark.parametrize("form", FORMATS)
def test_experts_run_grouped(pack, threads, form):
    threads(3)
    weights, exact = zip(*(weights_in(form, 50, 200) for _ in range(6)), strict=True)
    biases = torch.randn(6, 50)
    stack = pack(weights, biases)
    for counts in [(0, 1, 0, 0, 0, 1), (40, 0, 1, 13, 2, 7), (0,) * 6]:
        experts = torch.arange(6).repeat_interleave(torch.tensor(counts))
        x = inputs_for(form, len(experts), 200)
        expected = (torch.stack(exact)[experts] @ x.double()[..., None])[..., 0] + biases[experts]
        torch.testing.assert_close(stack.grouped(x, experts), expected.float(), atol=2e-5, rtol=0)


def test_activations_are_rounded_group_by_group(pack):
    weight, exact = weights_in(8, 40, 256)
    x = torch.randn(7, 256)
    x[:, 3], x[:, 64:96] = 1000, 0
    groups = x.view(7, -1, GROUP)
    scales = groups.abs().amax(-1, keepdim=True) / 127
    rounded = ((groups / scales).nan_to_num().round() * scales).flatten(1)
    project = pack([weight])
    torch.testing.assert_close(project(x), F.linear(rounded, exact.float()), atol=1e-3, rtol=0)
    x[2, 100] = torch.nan
    assert project(x).isnan().all(1).tolist() == [row == 2 for row in range(7)]


def test_out_is_filled_and_bad_arguments_are_refused(pack):
    project, x = pack([torch.randn(37, 20)]), torch.randn(3, 40)[:, ::2]
    space = torch.zeros(5, 37)
    project(x, out=space[1:4])
    assert space.equal(F.pad(project(x.contiguous()), (0, 0, 1, 1)))
    for out in (space, space[1:4].bfloat16(), torch.empty(37, 3).T):
        with pytest.raises(ValueError, match="out must be"):
            project(x, out=out)
    with pytest.raises(ValueError, match="20 inputs"):
        project(space)
    for index in (-1, 37):
        with pytest.raises(IndexError):
            project.rows(torch.tensor([index]))
        with pytest.raises(IndexError):
            project.grouped(x, torch.tensor([0, 0, index]))


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_torch_runs_experts_too(bits):
    torch.manual_seed(0)
    backend, weights, biases = Backend(), torch.randn(4, 30, 50), torch.randn(4, 30)
    backend.bits = bits
    x, experts = torch.randn(5, 50), torch.tensor([0, 0, 2, 3, 3])
    exact = weights
    if bits:
        exact = torch.stack([quantize(weight, bits).floats() for weight in weights])
    expected = (exact[experts] @ x[..., None])[..., 0] + biases[experts]
    torch.testing.assert_close(backend.experts(weights, biases)(x, experts), expected)
