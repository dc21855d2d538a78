"""CacheBlend on plain transformers, and a rig that holds blended requests against it."""

import sys
import tempfile
from functools import cache
from pathlib import Path

import tiny
import torch
import transformers
from rig import TOLERANCE, Rig, words

from warmturn.core.blend import Blend
from warmturn.models import load_model

HEAD = 16
PIECE = 256


@cache
def deep_pair(family, kernels="auto", layers=4, **overrides):
    """Tokens are chosen in the second layer, so two layers would show nothing of the choice."""
    with tempfile.TemporaryDirectory() as folder:
        overrides = {name: dict(v) if isinstance(v, tuple) else v for name, v in overrides.items()}
        if "layer_types" in tiny.config(family).to_dict():
            overrides["layer_types"] = ["full_attention"] * layers
        hf_model = tiny.save(family, folder, num_hidden_layers=layers, **overrides)
        return hf_model, load_model(Path(folder), "auto", "float32", kernels=kernels)


def _forward(hf_model, tokens, change_kv):
    """Run transformers, with each layer's keys and values passed through `change_kv`."""

    def attend(module, q, k, v, mask, scaling, **_):
        k, v = change_kv(module.layer_idx, k.clone(), v.clone())
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("blended", attend)
    usual, hf_model.config._attn_implementation = hf_model.config._attn_implementation, "blended"
    try:
        return tiny.oracle(hf_model, tokens)
    finally:
        hf_model.config._attn_implementation = usual


def _moved_kv(hf_model, tokens, distance):
    """By layer: the KV of a prompt of these tokens, as if it began so many positions later."""
    rotary = hf_model.base_model.rotary_emb
    turns = rotary(torch.zeros(1), torch.tensor([[distance]]))
    cos, sin = (each / rotary.attention_scaling for each in turns)
    rotate = sys.modules[type(hf_model.base_model).__module__].apply_rotary_pos_emb
    found = {}

    def note(layer, k, v):
        found[layer] = rotate(k, k, cos, sin)[1], v
        return k, v

    _forward(hf_model, tokens, note)
    return found


def reference(hf_model, tokens, blend):
    """The logits after every token. Only those of the tokens that are computed mean anything."""
    chunks, share = blend.chunks, blend.share
    check_layer = max(1, hf_model.config.num_hidden_layers // 10)
    alone = [_moved_kv(hf_model, tokens[chunk.start : chunk.stop], chunk.start) for chunk in chunks]
    # By chunk: its positions that keep the chunk's KV.
    stale = {chunk: range(HEAD, len(chunk)) for chunk in chunks}

    def choose(chunk, moved, v):
        here = slice(chunk.start, chunk.stop)
        errors = ((v[:, :, here] - moved[1]) ** 2).sum((0, 1, 3))
        length = len(chunk) - HEAD
        count = -(-length // PIECE)
        stale[chunk] = []
        for number in range(count):
            first, last = (HEAD + length * each // count for each in (number, number + 1))
            worst_first = errors[first:last].argsort(descending=True) + first
            stale[chunk] += worst_first[max(share > 0, round(share * (last - first))) :].tolist()

    def mix(layer, k, v):
        for chunk, kv in zip(chunks, alone, strict=True):
            if layer == check_layer:
                choose(chunk, kv[layer], v)
            if layer > check_layer or share == 0:
                inside = torch.tensor(stale[chunk], dtype=torch.long)
                k[:, :, inside + chunk.start] = kv[layer][0][:, :, inside]
                v[:, :, inside + chunk.start] = kv[layer][1][:, :, inside]
        return k, v

    return _forward(hf_model, tokens, mix)


def arrange(documents, share=0.25, seed=0, start=()):
    """Return a prompt with a few other tokens around each document, and its `Blend`."""
    tokens, chunks = list(start), []
    for number, document in enumerate(documents):
        tokens += words(1 + (seed + number) % 5, 1000 + seed + number)
        chunks.append(range(len(tokens), len(tokens) + len(document)))
        tokens += document
    return tokens + words(4, 2000 + seed), Blend(tuple(chunks), share)


def reusable(blend):
    return sum(len(chunk) - HEAD for chunk in blend.chunks)


class BlendRig(Rig):
    """A `Rig` on a deeper model, which checks a blended request's logits against `reference`."""

    def __init__(self, family="llama", folder=None, *, pair=None, **options):
        hf_model, model = pair or deep_pair(family)
        super().__init__("llama", folder, model=model, **options)
        self.hf_model = hf_model

    def forward(self, spans, memory, tape=None, **fed):
        logits = self.model.forward(spans, memory, tape, **fed)
        by_slot = {sequence.slot: request for request, sequence in self.loop.sequences.items()}
        rows = iter(logits.cpu())
        for span in spans:
            if span.logits and span.slot in by_slot:
                self.turns[by_slot[span.slot]].offer(span, [next(rows) for _ in range(span.logits)])
        self.steps.append([(span.start, span.end) for span in spans])
        return logits

    def error(self, turn):
        blend = turn.request.prompt.blend
        if blend is None or blend.share == 1 or not turn.logits:
            return super().error(turn)
        expected = reference(self.hf_model, turn.history[:-1], blend)
        difference = torch.stack(turn.logits) - expected[len(turn.prompt) - 1 :]
        return difference.abs().nan_to_num(torch.inf).max().item()

    def ask(self, tokens, blend=None, new=3, **prompt):
        """One whole request, whose answer is right and whose counts add up."""
        turn = self.send(tokens, new, blend=blend, **prompt)
        self.wait(turn)
        assert len(turn.logits) == new
        assert turn.cached + sum(turn.reuse.computed.values()) == len(tokens)
        return turn

    def is_inexact(self, turn):
        return Rig.error(self, turn) > 100 * TOLERANCE
