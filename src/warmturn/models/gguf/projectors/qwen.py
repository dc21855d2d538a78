"""The projector of Qwen3-VL and Qwen3.5."""

import torch

from warmturn.models.gguf.architectures.common import Fields
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.layer import Layer
from warmturn.models.gguf.projectors.common import (
    ProjectorFile,
    ProjectorType,
    Settings,
    in_every_layer,
)
from warmturn.models.gguf.rope import axis_sections

# By the architecture of the text model.
_MODEL_TYPES = {
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
}
_TOWER = "model.visual"
_LAYER_NAMES = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_OUTER_NAMES = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
_DEEP_STACK_NAMES = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
# A patch spans two frames, and the converter stores each frame's kernel on its own.
_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
# The published models' limits on the features of an image, which the converter leaves out.
_FEWEST_FEATURES = 64
_MOST_FEATURES = 16384


def _settings(file: ProjectorFile, text: Description) -> Settings:
    patch = file.integer("patch_size")
    merged = file.integer("spatial_merge_size", 2)
    file.ignore("image_size")  # it follows from the table of positions
    tower: Fields = {
        "depth": file.integer("block_count"),
        "hidden_size": file.integer("embedding_length"),
        "intermediate_size": file.integer("feed_forward_length"),
        "num_heads": file.integer("attention.head_count"),
        "num_position_embeddings": file.shape("v.position_embd.weight")[0],
        "out_hidden_size": file.integer("projection_dim"),
        "patch_size": patch,
        "spatial_merge_size": merged,
    }
    names = {name: f"{_TOWER}.{new_name}" for name, new_name in _OUTER_NAMES.items()}
    names |= in_every_layer(file, f"{_TOWER}.blocks", _LAYER_NAMES)
    deep_layers = _deep_stack_layers(file, text)
    for index, layer in enumerate(deep_layers):
        for name, new_name in _DEEP_STACK_NAMES.items():
            merger = f"{_TOWER}.deepstack_merger_list.{index}"
            names[f"v.deepstack.{layer}.{name}"] = f"{merger}.{new_name}"

    model_type = _MODEL_TYPES[text.model.metadata["general.architecture"]]
    if model_type.startswith("qwen3_vl"):
        tower["deepstack_visual_indexes"] = deep_layers
    pixels = (patch * merged) ** 2  # of one feature
    size = {
        "shortest_edge": file.integer("image_min_pixels", _FEWEST_FEATURES * pixels),
        "longest_edge": file.integer("image_max_pixels", _MOST_FEATURES * pixels),
    }
    return Settings(
        config={"model_type": model_type, "vision_config": tower},
        processor={"patch_size": patch, "merge_size": merged, "size": size},
        names=names,
        text={"rope_parameters": {"mrope_section": axis_sections(text)}},
    )


def _deep_stack_layers(file: ProjectorFile, text: Description) -> list[int]:
    """Return the tower's layers whose outputs are added to the text model's first layers."""
    is_deep = file.value("is_deepstack_layers", [])
    layers = [layer for layer, flag in enumerate(is_deep) if flag]
    expected = text.integer("n_deepstack_layers", 0)
    if len(layers) != expected:
        raise ValueError(f"it has {len(layers)} DeepStack layers, and the model takes {expected}")
    return layers


def _restore(layer: Layer) -> None:
    first, second = _FRAMES
    layer.tensors[first] = torch.stack([layer.floats(first), layer.floats(second)], 2)
    del layer.tensors[second]


QWEN3_VL = ProjectorType(tuple(_MODEL_TYPES), ("<|image_pad|>",), _settings, _restore)
