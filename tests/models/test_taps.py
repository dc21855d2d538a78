"""The hidden states that a trained drafter reads, on each way of running the target."""

from contextlib import ExitStack

import pytest
import tiny
import torch
from ranked import checkpoint
from rig import TOLERANCE, pair

from warmturn.core.layout import Layout
from warmturn.models import load_model
from warmturn.models.drafters.config import has_several_streams
from warmturn.models.taps import tap_layers
from warmturn.ops.backend import Backend
from warmturn.ops.batch import Batch
from warmturn.runner.graph_capture import capture_graphs, graph_limits
from warmturn.runner.made_up_steps import MadeUpSteps
from warmturn.runner.model_runner import ModelRunner
from warmturn.scheduler.budget import Capacity
from warmturn.store.device_pool import DevicePool


class Tapped:
    """A model that taps its last layer's output, its embeddings and its second layer's input."""

    def __init__(self, hf_model, model):
        self.hf_model, self.model = hf_model, model
        tap_layers(model, [hf_model.config.num_hidden_layers, 0, 1])
        self.pool = DevicePool(Layout(model.spec, 32), 40, 3, model.device)
        self.memory = ModelRunner(model, self.pool, (), lambda answer: None).memory
        self.steps = MadeUpSteps(self.pool.layout, Capacity(40, 2, 1, 64), 16, model.vocab_size)

    @torch.inference_mode()
    def check(self, tokens, logits):
        self.pool.restore_state(0, None)
        span = self.steps.span(0, 0, tokens, logits)
        batch = Batch([span], self.memory, self.model.device)
        found = self.model.backend.step(batch, self.model.run).cpu()

        ids = torch.tensor(span.tokens)[None].long()
        outputs = []
        with ExitStack() as hooks:
            for layer in self.hf_model.base_model.layers:
                hooks.enter_context(layer.register_forward_hook(lambda _, x, y: outputs.append(y)))
            result = self.hf_model(ids, use_cache=False)
        outputs = [output[0] if isinstance(output, tuple) else output for output in outputs]
        outputs = [output.mean(2) if output.ndim == 4 else output for output in outputs]  # streams
        embedded = self.hf_model.get_input_embeddings()(ids)
        expected = torch.cat([outputs[-1], embedded, outputs[0]], 2)[0]
        torch.testing.assert_close(batch.hidden.cpu(), expected, atol=TOLERANCE, rtol=1e-5)
        torch.testing.assert_close(
            found, result.logits[0, tokens - logits :], atol=TOLERANCE, rtol=0
        )


def tapped(family, **options):
    return Tapped(pair(family)[0], load_model(checkpoint(family), dtype="float32", **options))


@pytest.mark.parametrize("family", tiny.families(quick=("llama", "lara_mini")))
def test_every_token_is_tapped_whichever_need_logits(family):
    if has_several_streams(tiny.config(family)):
        pytest.skip("trained drafters are refused for this family")
    model = tapped(family)
    for logits in (0, 1, 9):
        model.check(9, logits)


def test_layers_whose_additions_are_fused_with_the_next_norm(monkeypatch):
    monkeypatch.setattr(Backend, "fuses_elementwise", True)
    tapped("llama", kernels="torch").check(9, 1)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.usefixtures("interpreter")
def test_a_graph_hands_them_out(tmp_path, monkeypatch):
    from graphed import DEVICE, Captures, use_gpu_backend  # it needs Triton

    captures = Captures()
    use_gpu_backend(monkeypatch, captures)
    hf_model = tiny.save("lfm2", tmp_path, layer_types=["conv", "conv"], num_hidden_layers=2)
    model = Tapped(hf_model, load_model(tmp_path, str(DEVICE), "float32"))
    limits = graph_limits(model.pool.layout, 1, 64, 16)
    capture_graphs(model.model, model.pool, model.memory, model.steps, limits)
    replayed = captures.replayed
    model.check(1, 1)
    assert captures.replayed == replayed + 1
