"""`use_replayssm` in decode graphs: real ones on a GPU, and else closures in the interpreter."""

import pytest
import tiny
from rig import Rig, words

from warmturn.models import load_model
from warmturn.runner.graph_capture import graph_limits

pytest.importorskip("triton")
from graphed import DEVICE, ON_GPU, Captures, use_gpu_backend


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.usefixtures("interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the padding row is NaN
def test_a_padded_graph_fills_and_flushes_the_buffer(tmp_path, monkeypatch):
    captures = Captures()
    use_gpu_backend(monkeypatch, captures)
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    layers = {"layer_types": ["linear_attention"], "num_hidden_layers": 1}
    hf_model = tiny.save("qwen3_5", tmp_path, **heads, **layers)
    model = load_model(tmp_path, str(DEVICE), "float32")
    rig = Rig("qwen3_5", model=model, use_replayssm=True, max_running=2)
    rig.hf_model = hf_model

    turn = rig.send(words(14, 0), new=6)
    if not ON_GPU:  # where the warm-up has captured them
        rig.until(lambda: turn.reply)
        limits = graph_limits(rig.layout, 2, 64, 16)._replace(sizes=(2,))
        with model.backend.graphs.capturing(limits):
            rig.step()
    rig.until(lambda: len(turn.reply) == 5)
    [buffer] = rig.runner.memory.scan_buffers.values()
    assert (buffer.counts[rig.loop.sequences[turn.request].slot] == 2).all()
    rig.wait(turn)
    assert captures.replayed >= 4
    assert rig.ask(turn.history + words(2, 1), new=1).cached == 19
