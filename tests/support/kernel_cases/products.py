import torch
from formats import FORMATS
from mixtures import mixed_weight, random_layer, routed_tokens

from warmturn.ops.quantized import Format

BF16 = torch.bfloat16


def launch_all(backend, published):
    if published:
        launch_published(backend)
        return
    # Most of the time goes to `multiply`. With equal shapes, the experts' two share a compile.
    form = FORMATS["GPTQ"]
    layer = random_layer([form], 4, 32, 32, BF16, "gateless")
    layer.on(backend)(*routed_tokens(layer, 1, 2, BF16, "cpu"))
    matrix = backend.projection(mixed_weight([FORMATS["Q4_K"]], 8, 1024), None)
    matrix(torch.empty(1, 1024, dtype=BF16))
    matrix.rows(torch.tensor([0]))


def launch_published(backend):
    """Only the number of inputs is compiled in, so the matrices have few outputs."""
    for form in FORMATS.values():
        if isinstance(form, Format):
            matrix = backend.projection(mixed_weight([form], 32, 4096), None)
            matrix(torch.empty(1, 4096, dtype=BF16))
    # The largest tiles, with the formats that take the most shared memory.
    for dtype in (BF16, torch.float32):
        weight = mixed_weight([FORMATS["FP8 blocks"], dtype], 32, 4096)
        matrix = backend.projection(weight, torch.empty(32, dtype=dtype))
        for tokens in (64, 512):
            matrix(torch.empty(tokens, 4096, dtype=dtype))
    # The widths of gpt-oss's experts, Qwen3.5-35B's, and Nemotron-3-Nano's.
    layers = [
        random_layer([FORMATS["MXFP4"]], 4, 2880, 2880, BF16, "gpt-oss", biased=True),
        random_layer([BF16], 4, 2048, 512, BF16),
        random_layer([FORMATS["FP8 blocks"]], 4, 2688, 1856, BF16, "gateless"),
    ]
    for layer in layers:
        mixture = layer.on(backend)
        for tokens in (1, 32, 512):
            mixture(*routed_tokens(layer, tokens, 4, BF16, "cpu"))
    layer = random_layer([torch.float32], 4, 512, 512, torch.float32, "gelu")
    layer.on(backend)(*routed_tokens(layer, 512, 4, torch.float32, "cpu"))
