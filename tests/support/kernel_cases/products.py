import torch
from formats import FORMATS
from mixtures import mixed_weight, random_layer, routed_tokens

BF16 = torch.bfloat16


def launch_all(backend, published):
    if published:
        launch_published(backend)
        return
    # Most of the time goes to `multiply`, so its three launches here share two compiles.
    form = FORMATS["GPTQ"]
    layer = random_layer([form], 4, 32, 32, BF16, "gateless")
    layer.on(backend)(*routed_tokens(layer, 1, 2, BF16, "cpu"))
    matrix = backend.projection(mixed_weight([FORMATS["Q4_K"]], 8, 1024), None)
    matrix(torch.empty(1, 1024, dtype=BF16))
    matrix.rows(torch.tensor([0]))


def launch_published(backend):
    """Only the number of inputs is compiled in, so the matrices have few outputs."""
    for form in FORMATS.values():
        matrix = backend.projection(mixed_weight([form, FORMATS["int8"]], 32, 4096), None)
        for tokens in (1, 64, 512):
            matrix(torch.empty(tokens, 4096, dtype=BF16))
    # The widths of gpt-oss's experts, Qwen3.5-35B's, and Nemotron-3-Nano's.
    layers = [
        random_layer([FORMATS["MXFP4"]], 4, 2880, 2880, BF16, "gpt-oss", biased=True),
        random_layer([BF16], 4, 2048, 512, BF16),
        random_layer([FORMATS["Q4_K"]], 4, 2048, 512, BF16, "gelu"),
        random_layer([FORMATS["NVFP4"]], 4, 2688, 1856, BF16, "gateless"),
    ]
    for layer in layers:
        mixture = layer.on(backend)
        for tokens in (1, 32, 512):
            mixture(*routed_tokens(layer, tokens, 4, BF16, "cpu"))
    layer = random_layer([torch.float32], 4, 2048, 512, torch.float32)
    layer.on(backend)(*routed_tokens(layer, 512, 4, torch.float32, "cpu"))
