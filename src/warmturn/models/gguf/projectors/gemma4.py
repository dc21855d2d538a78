"""Gemma 4's projectors: the one with a tower, and the unified model's, which has none."""

import torch

from warmturn.models.gguf.architectures.common import Fields
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.layer import Layer
from warmturn.models.gguf.projectors.common import (
    COLOURS,
    ProjectorFile,
    ProjectorType,
    Settings,
    in_every_layer,
)

_TOWER = "model.vision_tower"
_PATCHES = "v.patch_embd.weight"
_POSITIONS = "v.position_embd.weight"
_NORM_NAMES = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
_LINEAR_NAMES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
# The smaller models clamp the inputs and outputs of each linear layer to these.
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_OUTER_NAMES = {
    "v.patch_embd": f"{_TOWER}.patch_embedder.input_proj",
    _POSITIONS: f"{_TOWER}.patch_embedder.position_embedding_table",
    "v.std_bias": f"{_TOWER}.std_bias",
    "v.std_scale": f"{_TOWER}.std_scale",
    "mm.input_projection": "model.embed_vision.embedding_projection",
}
_UNIFIED_NAMES = {
    "v.patch_norm.1": "model.embed_vision.patch_ln1",
    "v.patch_embd": "model.embed_vision.patch_dense",
    "v.patch_norm.2": "model.embed_vision.patch_ln2",
    _POSITIONS: "model.embed_vision.pos_embedding",
    "v.patch_norm.3": "model.embed_vision.pos_norm",
    "mm.input_projection": "model.embed_vision.multimodal_embedder.embedding_projection",
}
# A feature stands for a square of this many patches a side, unless the file says otherwise.
_POOLED = 3
# No file says whether an image's tokens see its later ones. Like llama.cpp, know the two models in
# which they do not, E2B and E4B, by their widths.
_CAUSAL_WIDTHS = (1536, 2560)
# In the layers' own embeddings, an image's tokens count as this one.
_PAD_ID = 0


def _patch_fields(file: ProjectorFile) -> Fields:
    """Return the fields that the vision config and the processor's settings both have."""
    file.ignore("image_size")  # an image keeps its own shape
    return {
        "patch_size": file.integer("patch_size"),
        "pooling_kernel_size": file.integer("projector.scale_factor", _POOLED),
    }


def _settings(file: ProjectorFile, text: Description) -> Settings:
    (head_dim,) = file.shape("v.blk.0.attn_q_norm.weight")
    tower = {
        **file.tower_fields(),
        **_patch_fields(file),
        "head_dim": head_dim,
        "num_key_value_heads": file.shape("v.blk.0.attn_k.weight")[0] // head_dim,
        "position_embedding_size": file.shape(_POSITIONS)[1],
        "rms_norm_eps": file.norm_epsilon(),
        "standardize": "v.std_scale" in file.model.tensors,
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in file.model.tensors,
    }
    layer_names = dict(_NORM_NAMES)
    for name, new_name in _LINEAR_NAMES.items():
        layer_names[name] = f"{new_name}.linear"
        layer_names |= {f"{name}.{bound}": f"{new_name}.{bound}" for bound in _BOUNDS}
    is_causal = text.integer("embedding_length") in _CAUSAL_WIDTHS
    return Settings(
        config={"model_type": "gemma4", "vision_config": tower},
        processor=_patch_fields(file),
        names=_OUTER_NAMES | in_every_layer(file, f"{_TOWER}.encoder.layers", layer_names),
        text={
            "pad_token_id": _PAD_ID,
            "use_bidirectional_attention": None if is_causal else "vision",
        },
    )


def _restore(layer: Layer) -> None:
    # The converter makes the patches' matrix a convolution, [outputs, colours, rows, columns].
    layer.tensors[_PATCHES] = layer.floats(_PATCHES).permute(0, 2, 3, 1).flatten(1)
    for name in layer.tensors:
        if name.endswith(_BOUNDS):
            layer.reshape(name)


def _unified_settings(file: ProjectorFile, text: Description) -> Settings:
    file.require("block_count", 0)
    file.ignore("attention.head_count")
    embedder = _patch_fields(file) | {
        "mm_embed_dim": file.integer("embedding_length"),
        "mm_posemb_size": file.shape(_POSITIONS)[1],
        "output_proj_dims": file.shape("mm.input_projection.weight")[1],
        "rms_norm_eps": file.norm_epsilon(),
    }
    return Settings(
        config={"model_type": "gemma4_unified", "vision_config": embedder},
        processor=_patch_fields(file),
        names=_UNIFIED_NAMES,
        # Its text model has Gemma 4's architecture in GGUF, and differs only within an image.
        text={"model_type": "gemma4_unified_text", "use_bidirectional_attention": "vision"},
    )


def _restore_unified(layer: Layer) -> None:
    # The converter orders a square's values by colour and then by pixel, and transformers by pixel.
    values = layer.tensors[_PATCHES].shape[-1]
    by_pixel = torch.arange(values).view(COLOURS, -1).T.flatten()
    layer.reorder_inputs(_PATCHES, by_pixel)
    layer.reorder_outputs("v.patch_norm.1.weight", by_pixel)
    layer.reorder_outputs("v.patch_norm.1.bias", by_pixel)
    layer.tensors[_POSITIONS] = layer.floats(_POSITIONS).transpose(0, 1)


GEMMA4 = ProjectorType(("gemma4",), ("<|image|>",), _settings, _restore)
GEMMA4_UNIFIED = ProjectorType(("gemma4",), ("<|image|>",), _unified_settings, _restore_unified)
