"""Seeded layers of routed experts, their exact results, and a back end to run them."""

from typing import NamedTuple

import torch
from formats import random_weight
from torch.nn import functional as F

from warmturn.ops.cuda.choice import Chooser
from warmturn.ops.cuda.products import GpuProducts
from warmturn.ops.reference.experts import Activation
from warmturn.ops.weights import Weight

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def _gated(function):
    def activate(x):
        gate, up = x.chunk(2, -1)
        return function(gate) * up

    return activate


def _clamped_swiglu(x):
    gate, up = x[..., ::2].clamp(max=0.8), x[..., 1::2].clamp(-0.8, 0.8)
    return gate * torch.sigmoid(1.7 * gate) * (up + 1)


ACTIVATIONS = {
    "silu": Activation(_gated(F.silu), True, "silu"),
    "gelu": Activation(_gated(lambda x: F.gelu(x, approximate="tanh")), True, "gelu tanh"),
    "gateless": Activation(lambda x: x.relu().square(), False, "relu squared"),
    "gpt-oss": Activation(_clamped_swiglu, True, "clamped swiglu", alpha=1.7, limit=0.8),
    "unknown": Activation(_gated(F.softsign), True),
}


def mixed_weight(forms, *shape):
    """Return a weight whose rows are shared among these formats, and shuffled if there are two."""
    *experts, outputs, inputs = shape
    counts = [len(rows) for rows in torch.arange(outputs).chunk(len(forms))]
    pieces = [random_weight(f, *experts, n, inputs) for f, n in zip(forms, counts, strict=True)]
    weight = Weight.concatenate(pieces)
    return weight if len(forms) == 1 else weight.take(torch.randperm(outputs))


class Layer(NamedTuple):
    up: Weight
    up_biases: torch.Tensor | None
    activation: Activation
    down: Weight
    down_biases: torch.Tensor | None

    def on(self, backend):
        up = backend.experts(self.up, self.up_biases)
        return backend.mixture(up, self.activation, backend.experts(self.down, self.down_biases))

    def exact(self, x, chosen, weights):
        """One expert at a time, in float32, with no sorting."""
        ups, downs = self.up.floats(), self.down.floats()
        out = torch.zeros(x.shape, device=x.device)
        for expert in chosen.unique().tolist():
            inner = x.float() @ ups[expert].to(x.device).T
            if self.up_biases is not None:
                inner += self.up_biases[expert].to(x.device)
            rows = self.activation.function(inner) @ downs[expert].to(x.device).T
            if self.down_biases is not None:
                rows += self.down_biases[expert].to(x.device)
            out += rows * (weights.float() * (chosen == expert)).sum(1, keepdim=True)
        return out


def random_layer(forms, experts, width, inner, dtype, activation="silu", biased=False):
    activation = ACTIVATIONS[activation]
    outputs = 2 * inner if activation.is_gated else inner
    up = mixed_weight(forms, experts, outputs, width).to(dtype)
    down = mixed_weight(forms, experts, width, inner).to(dtype)
    up_biases, down_biases = (
        torch.randn(experts, count).to(dtype) if biased else None for count in (outputs, width)
    )
    return Layer(up, up_biases, activation, down, down_biases)


def routed_tokens(layer, tokens, top_k, dtype, device=DEVICE):
    """Return a mixture's arguments. Low experts are chosen more often than high ones."""
    experts, _, width = layer.up.shape
    best = (torch.rand(tokens, experts) * torch.linspace(1, 0.5, experts)).topk(top_k)
    x = torch.randn(tokens, width).to(device, dtype)
    return x, best.indices.to(device), best.values.to(device)


class Products(GpuProducts):
    """A GPU's products beside torch's other operators, which are quicker than the interpreter."""

    def __init__(self, checks=False, libraries=True):
        super().__init__()
        self.chooser = Chooser(libraries, checks)
        self.device = DEVICE
