import pytest
import torch
from formats import FORMATS, random_weight, width_for

from warmturn.ops.backend import Backend, CpuBackend
from warmturn.ops.cuda.capture import HostSyncDetector
from warmturn.ops.reference import linear
from warmturn.ops.rounding import quantize


@pytest.mark.parametrize("arithmetic", ["native", "widened"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("biased", [False, True])
def test_projections_match_float64(monkeypatch, arithmetic, dtype, biased):
    monkeypatch.setattr(linear, "_TILE_ELEMENTS", 1)
    torch.manual_seed(0)
    # Big enough to be packed, transposed like gpt-oss's experts, and not a whole number of tiles.
    weight = (torch.randn(250, 300) / 16).to(dtype).T
    bias = torch.randn(300).to(dtype) if biased else None
    project = CpuBackend(dtype, arithmetic).projection(weight, bias)
    for shape in [(1, 0), (1,), (3,), (1, 41), (530,)]:
        x = torch.randn(*shape, 500).to(dtype)[..., ::2]
        expected = x.double() @ weight.double().T + (bias.double() if biased else 0)
        tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
        torch.testing.assert_close(project(x), expected.to(dtype), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_torch_keeps_the_values_of_every_format(form):
    torch.manual_seed(0)
    weight = random_weight(form, 9, width_for(form, 45))
    indices = torch.tensor([[8, 0], [3, 3]])
    assert Backend().embedding(weight).rows(indices).float().equal(weight.floats()[indices])


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_graph_can_capture_the_products_of_every_format(form):
    torch.manual_seed(0)
    weight = random_weight(form, 9, width_for(form, 45))
    exact = weight.floats()
    matrix = Backend().projection(weight.to(torch.float32), None, tied=True)
    x, indices = torch.randn(2, weight.shape[1]), torch.tensor([8, 0])
    with HostSyncDetector(x.device):
        product, rows = matrix(x), matrix.rows(indices)
    torch.testing.assert_close(product, x @ exact.T)
    assert rows.equal(exact[indices])


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_torch_runs_experts(bits):
    torch.manual_seed(0)
    backend, weights, biases = Backend(), torch.randn(4, 30, 50), torch.randn(4, 30)
    backend.bits = bits
    x, experts = torch.randn(5, 50), torch.tensor([0, 0, 2, 3, 3])
    exact = weights
    if bits:
        exact = torch.stack([quantize(weight, bits).floats() for weight in weights])
    expected = (exact[experts] @ x[..., None])[..., 0] + biases[experts]
    torch.testing.assert_close(backend.experts(weights, biases)(x, experts), expected)
