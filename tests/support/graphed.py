"""Decode graphs with or without a GPU. Without one, to replay is to run the same closure again."""

import torch

from warmturn.models import loading
from warmturn.ops.backend import Backend
from warmturn.ops.cuda import graphs
from warmturn.ops.cuda.backend import GpuBackend

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")


class Captures:
    """Makes capturers, and counts what they do. `spoil` may change a pass before its capture."""

    def __init__(self, spoil=lambda forward: forward):
        self.captured = self.replayed = 0
        self.spoil = spoil

    def __call__(self, device):
        capture = graphs.cuda_capturer(device) if device.type == "cuda" else lambda f: f

        def counted(forward):
            repeat = capture(self.spoil(forward))
            self.captured += 1

            def replay():
                self.replayed += 1
                repeat()

            return replay

        return counted


def use_gpu_backend(monkeypatch, captures, kind=GpuBackend):
    """Load models on a GPU back end. To spare the interpreter, torch does their norms."""

    def choose(device, dtype, *_):
        backend = kind(graphs.DecodeGraphs(captures), checks=ON_GPU)
        backend.device, backend.activation_dtype = device, dtype
        if not ON_GPU:
            backend.elementwise = Backend().elementwise
        return backend

    monkeypatch.setattr(loading, "choose_backend", choose)
