import sparse_steps
import torch
from attending import Layer, Sequence, Step

CPU = torch.device("cpu")
SMALL = [Layer(dim=48, dtype=torch.bfloat16, latent=True)]
INDEXES = [
    Layer(32, dim=128, dtype=torch.bfloat16, latent=True),
    Layer(64, dim=128, dtype=torch.bfloat16, latent=True, narrow="fp8"),
    Layer(64, dim=128, latent=True),
]
ATTENTIONS = [
    Layer(128, dim=576, dtype=torch.bfloat16, latent=True),
    Layer(8, dim=576, dtype=torch.bfloat16, latent=True, narrow="fp8"),
    Layer(64, dim=512, dtype=torch.bfloat16, latent=True, window=128),
    Layer(16, 2, 256, dtype=torch.float16),
]


def launch_all(backend, published):
    for layer in INDEXES if published else SMALL:
        step = Step(layer, [Sequence(40, 1)], device=CPU)
        backend.choose_positions(step.batch, (0, "latent"), step.q, step.q[..., 0], count=2048)
    for layer in ATTENTIONS if published else SMALL:
        step = Step(layer, [Sequence(40, 1)], device=CPU)
        sparse_steps.attend(backend, step, torch.zeros(1, 64, dtype=torch.int32), scale=1)
