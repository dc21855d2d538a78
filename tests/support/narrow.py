"""Narrow KV for tests: pools, and transformers with the same rounding as the oracle."""

import copy
import sys
from types import SimpleNamespace

import torch
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, eager_mask

from warmturn.core.layout import Layout
from warmturn.core.spec import Part, StateClass, StateSpec
from warmturn.store.device_pool import DevicePool

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
KINDS = tuple(DTYPES)


def rounded(x, kind):
    """What is read back after `x` is stored. It shares no code with the kernels."""
    largest = 127 if kind == "int8" else 448
    scale = (x.abs().amax(-1, keepdim=True) / largest).clamp(2.0**-100).bfloat16().float()
    codes = x / scale
    if kind == "int8":
        return codes.round() * scale
    return codes.to(torch.float8_e4m3fn).float() * (codes.abs() >= 2**-6) * scale


def rounding_kv(hf_model, kind):
    """A copy of a transformers model, whose own attention gets rounded keys and values."""

    def attend(module, q, k, v, *others, **options):
        eager = sys.modules[type(module).__module__].eager_attention_forward
        if compressor := getattr(module, "compressor", None):
            window, entries = k.tensor_split([q.shape[2]], 2)
            entries = _rounded_slices(entries, compressor.compress_rate, kind)
            k = v = torch.cat([rounded(window, kind), entries], 2)
        elif not hasattr(module, "kv_lora_rank"):
            k, v = rounded(k, kind), rounded(v, kind)
        return eager(module, q, k, v, *others, **options)

    AttentionInterface.register(f"rounded_{kind}", attend)
    AttentionMaskInterface.register(f"rounded_{kind}", eager_mask)
    hf_model = copy.deepcopy(hf_model)
    hf_model.config._attn_implementation = f"rounded_{kind}"
    for module in hf_model.modules():
        if hasattr(module, "kv_lora_rank"):
            module.expand_kv = _rounding_latents(module.expand_kv, kind)
        if hasattr(module, "wk") or hasattr(module, "compress_ratio"):
            module.forward = _rounding_pooled_keys(module.forward, kind)
        if hasattr(module, "scorer"):
            _round_index_keys(module, kind)
    return hf_model


def _rounded_slices(entries, rate, kind):
    """Each token holds a slice of a compressed entry, with a scale of its own."""
    return rounded(entries.unflatten(-1, (rate, -1)), kind).flatten(-2)


def _round_index_keys(indexer, kind):
    def before_scoring(_, inputs):
        q, keys, x = inputs
        return q, _rounded_slices(keys, indexer.compress_rate, kind), x

    indexer.scorer.register_forward_pre_hook(before_scoring)


def _rounding_latents(expand_kv, kind):
    def expand(*pieces):
        latent = rounded(torch.cat(pieces, -1), kind)
        return expand_kv(*latent.split([piece.shape[-1] for piece in pieces], -1))

    return expand


def _rounding_pooled_keys(run_indexer, kind):
    """The indexer scores the keys that its cache returns. This one has no history."""
    cache = SimpleNamespace(
        get_compression_tail=lambda layer: None,
        update_compressed_states=lambda keys, *_, **__: rounded(keys, kind),
    )
    return lambda **arguments: run_indexer(**arguments | {"cache": cache})


def poisoned_pool(kind, shape, page, pages, names="kv", device="cpu"):
    """A real pool for one layer's KV, in which every byte is still NaN."""
    parts = tuple(Part(0, name, StateClass.FULL, shape, "float32") for name in names)
    pool = DevicePool(Layout(StateSpec(parts).narrowed(kind), page), pages, 0, torch.device(device))
    pool.poison()
    return pool
