"""Decode graphs with or without a GPU. Without one, to replay is to run the same closure again."""

from threading import Lock

import torch

from warmturn.core.layout import Layout
from warmturn.models import loading
from warmturn.ops.backend import Backend
from warmturn.ops.cuda import graphs
from warmturn.ops.cuda.backend import GpuBackend
from warmturn.runner.graph_capture import capture_graphs, graph_limits
from warmturn.runner.made_up_steps import MadeUpSteps
from warmturn.runner.model_runner import ModelRunner
from warmturn.scheduler.budget import Capacity
from warmturn.store.device_pool import DevicePool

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


def interpret_in_turns(monkeypatch):
    """Let ranks that are threads share Triton's interpreter, whose state is global."""
    from triton.runtime.interpreter import GridExecutor

    one_at_a_time, run = Lock(), GridExecutor.__call__

    def run_alone(*arguments, **constants):
        with one_at_a_time:
            return run(*arguments, **constants)

    monkeypatch.setattr(GridExecutor, "__call__", run_alone)


def capture(model, sequences=2):
    """Capture a model's graphs as the start does, and return them."""
    capacity = Capacity(pages=40, running=3, spare=2, context=64)
    pool = DevicePool(Layout(model.spec, 4), capacity.pages, capacity.slots, model.device)
    memory = ModelRunner(model, pool, (), lambda answer: None).memory
    steps = MadeUpSteps(pool.layout, capacity, 8, model.vocab_size)
    limits = graph_limits(pool.layout, sequences, capacity.context, 8)
    capture_graphs(model, pool, memory, steps, limits)
    return model.backend.graphs
