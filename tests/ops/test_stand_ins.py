"""Each stand-in equals the torch function that it replaces, and gives a row the same bits alone."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from warmturn.ops.native.invariant import BatchInvariantMode

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def check(compiled, function, x, *constants, rows=0):
    stand_in = BatchInvariantMode(compiled).wrap(function)
    whole = stand_in(x, *constants)
    expected = function(x.double(), *(each.double() for each in constants)).to(x.dtype)
    torch.testing.assert_close(whole, expected, equal_nan=True)
    for start, count in ((0, 1), (5, 1), (2, 7), (3, 0)):
        part = stand_in(x.narrow(rows, start, count), *constants)
        expected = whole.narrow(rows, start, count)
        torch.testing.assert_close(part, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_activation_functions(compiled, dtype):
    torch.manual_seed(0)
    x = (4 * torch.randn(70, 2 * 301)).to(dtype)[:, ::2]
    x[0, :7] = torch.tensor([0, 19.9, 20.1, 100, -100, 6e4, torch.nan])
    for function in (
        torch.sigmoid,
        F.silu,
        F.softplus,
        F.gelu,
        partial(F.gelu, approximate="tanh"),
    ):
        check(compiled, function, x)
    with BatchInvariantMode(compiled):
        expected = F.silu(x[1:])
        F.silu(x, inplace=True)
    assert torch.equal(x[1:], expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 1), (64, 4), (75, 37)])
def test_products_and_sums(compiled, dtype, inputs, outputs):
    torch.manual_seed(0)
    x = torch.randn(3, 41, inputs).to(dtype)
    weights = (torch.randn(3, outputs, inputs) / inputs**0.5).to(dtype)
    check(compiled, F.linear, x[0], weights[0], torch.randn(outputs).to(dtype))
    check(compiled, F.linear, x, weights[0], rows=1)
    check(compiled, torch.bmm, x, weights.mT, rows=1)
    check(compiled, lambda x: x.sum(1), x.transpose(0, 1))
    check(compiled, lambda x: x.sum(dim=1, keepdim=True), x.transpose(0, 1))
    with BatchInvariantMode(compiled), pytest.raises(ValueError, match="cannot multiply"):
        F.linear(x, weights[0, :, 1:])
