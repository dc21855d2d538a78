import torch

from warmturn.ops.blocks import Routing
from warmturn.ops.elementwise import Decay, Norm


def half(*shape):
    return torch.empty(3, *shape, dtype=torch.bfloat16)


def launch_all(backend, published):
    ops = backend.elementwise
    width, heads, dim, experts = (4096, 32, 128, 256) if published else (64, 2, 16, 8)
    hidden, by_head = half(1, width), half(heads, dim)
    norm, head_norm = Norm(torch.empty(width), 1e-6), Norm(torch.empty(dim), 1e-6)
    decay = Decay(torch.empty(heads), torch.empty(heads))
    mixed, key_shape = torch.empty(3, 2 * heads * dim), (heads // 2, dim)
    angles = half(dim // 4)
    ops.add_and_norm(hidden, hidden, norm)
    ops.gate(hidden, half(1, 1), "sigmoid", hidden)
    ops.rotate(by_head, half(1, dim), angles, angles, (head_norm, head_norm))
    ops.route(half(experts), Routing(experts, 3, True, True, 1.5, torch.empty(experts), 4, 2))
    ops.delta_inputs(mixed, half(heads), half(heads), decay, key_shape)
    ops.mamba_inputs(mixed, half(heads), decay, key_shape, (0.0, torch.inf))
    if not published:
        return
    ops.norm(half(1, 5376), Norm(None, 1e-6))
    ops.delta_output(by_head.float(), by_head.flatten(1), head_norm)
    grouped = Norm(torch.empty(1, 8192), 1e-6)
    ops.gated_norm(half(1, 8192).float(), half(1, 8192), "silu", grouped, gate_first=True)
    for function in ("silu", "gelu_tanh"):
        ops.gate(half(1, 12288), half(1, 12288), function)
    ops.rotate(by_head, by_head, half(dim // 2), half(dim // 2))
    ops.route(half(512), Routing(512, 10, False, True))
    by_channel = Decay(decay.rate, torch.empty(heads, dim))
    ops.delta_inputs(
        torch.empty(3, 3 * heads * dim), half(heads), by_head, by_channel, (heads, dim)
    )
