import pytest
import torch

from warmturn.ops.backend import CpuBackend
from warmturn.ops.reference import linear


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
