"""No request compiles or captures after the warm-up, as seen with the launch counter's model."""

import importlib
import pkgutil
import random

import pytest
from rig import Turn, words

from warmturn.engine.build import build_loop
from warmturn.engine.ranks import member
from warmturn.runner import graph_capture, warmup
from warmturn.settings import Settings

pytest.importorskip("triton")
from graphed import Captures
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import KernelInterface
from triton.runtime.jit import create_function_from_signature

from benchmarks.counting.counter import counting
from benchmarks.counting.meta_model import load_on_meta
from benchmarks.launches import layout_config
from warmturn.ops.cuda import graphs, kernels, recurrent

# A kernel that is first imported during a test in the interpreter stays one of the interpreter's.
for module in pkgutil.iter_modules(kernels.__path__):
    importlib.import_module(f"{kernels.__name__}.{module.name}")

GIB = 2**30


class Compilations:
    """Notes each kernel with all that Triton would compile it for."""

    def __init__(self, monkeypatch):
        self.seen = set()
        self._binders = {}
        self._backend = make_backend(GPUTarget("cuda", 90, 32))
        monkeypatch.setattr(
            KernelInterface, "__getitem__", lambda kernel, _: self._launcher(kernel)
        )

    def _launcher(self, kernel):
        if kernel.fn not in self._binders:
            bind = create_function_from_signature(kernel.signature, kernel.params, self._backend)
            self._binders[kernel.fn] = bind

        def launch(*arguments, **keywords):
            _, specialisation, options = self._binders[kernel.fn](*arguments, **keywords)
            self.seen.add((kernel.__name__, repr(specialisation), repr(options)))

        return launch


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"use_replayssm": True, "async_scheduling": True}, {"speculate": "ngram"}], ids=str
)
def test_no_request_compiles_or_captures_after_the_warm_up(options, monkeypatch):
    """The real scheduler plans the requests' steps, which run on the meta device."""
    layers = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    config = layout_config("Qwen3.5-35B-A3B", num_experts=16, vocab_size=256, **layers)
    monkeypatch.setattr(recurrent, "_FLA_SCAN", recurrent._TRITON_SCAN)
    monkeypatch.setattr(member, "warm_up", warmup.rehearse)
    monkeypatch.setattr(graph_capture, "_differ", lambda found, expected: False)
    model = load_on_meta(config, "triton")
    captures = Captures()
    model.backend.graphs = graphs.DecodeGraphs(captures)
    sizes = {"max_running": 3, "step_tokens": 150, "max_context": 700, "device_cache": GIB}
    settings = Settings(disk_cache=0, host_cache=0, pack="none", **sizes, **options)
    with counting(), monkeypatch.context() as patch:
        compilations = Compilations(patch)
        loop = build_loop(model, settings, lambda answer: None)
        at_start = set(compilations.seen)
        assert model.backend.graphs.sizes == [1, 2, 3]
        captures.replayed = 0
        rng = random.Random(0)
        lengths = [1, 16, 690, *(rng.randint(2, 200) for _ in range(3))]
        turns = [Turn(words(n, n), rng.randint(2, 8), [n // 2], "", 0) for n in lengths]
        for turn in turns:
            loop.add(turn.request)
        while not all(turn.outcome for turn in turns):
            loop.step()
        loop.close()
    assert not any(isinstance(turn.outcome, Exception) for turn in turns)
    assert len(at_start) > 12
    assert compilations.seen == at_start
    assert captures.captured == 3
    assert captures.replayed
