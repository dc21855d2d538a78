"""The projectors of Gemma 3 and SmolVLM, whose towers are both SigLIP."""

from warmturn.models.gguf.architectures.common import Fields
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.layer import Layer
from warmturn.models.gguf.projectors.common import (
    ProjectorFile,
    ProjectorType,
    Settings,
    in_every_layer,
)

_LAYER_NAMES = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
}
_OUTER_NAMES = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
}
_GEMMA3_NORM = "mm.soft_emb_norm.weight"
# Gemma 3 pools squares of this many patches a side, unless the file says otherwise.
_GEMMA3_POOLED = 4


def _tower_fields(file: ProjectorFile) -> Fields:
    return file.tower_fields() | {
        "image_size": file.integer("image_size"),
        "layer_norm_eps": file.norm_epsilon(),
    }


def _tower_names(file: ProjectorFile, tower: str) -> dict[str, str]:
    mlp = {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    # Early converters, which wrote the most used files, gave these two each other's names.
    _, inputs = file.shape("v.blk.0.ffn_up.weight")
    if inputs != file.integer("embedding_length"):
        mlp = {"ffn_up": "mlp.fc2", "ffn_down": "mlp.fc1"}
    names = {name: f"{tower}.{new_name}" for name, new_name in _OUTER_NAMES.items()}
    return names | in_every_layer(file, f"{tower}.encoder.layers", _LAYER_NAMES | mlp)


def _gemma3_settings(file: ProjectorFile, text: Description) -> Settings:
    tower = _tower_fields(file) | {"vision_use_head": False}
    side = tower["image_size"]
    pooled = file.integer("projector.scale_factor", _GEMMA3_POOLED)
    features = (side // tower["patch_size"] // pooled) ** 2
    names = _tower_names(file, "model.vision_tower") | {
        "mm.input_projection.weight": "model.multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "model.multi_modal_projector.mm_soft_emb_norm",
    }
    config = {"model_type": "gemma3", "vision_config": tower, "mm_tokens_per_image": features}
    return Settings(config, {"size": {"height": side, "width": side}}, names)


def _restore_gemma3(layer: Layer) -> None:
    if _GEMMA3_NORM in layer:  # it scales by `1 + weight`, and the converter adds the 1
        layer.tensors[_GEMMA3_NORM] = layer.floats(_GEMMA3_NORM) - 1


def _idefics3_settings(file: ProjectorFile, text: Description) -> Settings:
    tower = _tower_fields(file)
    side = tower["image_size"]
    config = {
        "model_type": "idefics3",
        "vision_config": tower,
        "scale_factor": file.integer("projector.scale_factor"),
        "pad_token_id": None,
    }
    # Early files do not say how large a whole image may be. It is then one tile.
    processor = {
        "size": {"longest_edge": file.integer("preproc_image_size", side)},
        "max_image_size": {"longest_edge": side},
    }
    names = _tower_names(file, "model.vision_model")
    names["mm.model.fc"] = "model.connector.modality_projection.proj"
    return Settings(config, processor, names)


# Gemma 3's image token comes after its SentencePiece vocabulary, so the converter may cut it off.
GEMMA3 = ProjectorType(
    ("gemma3",), ("<image_soft_token>", "<pad>"), _gemma3_settings, _restore_gemma3
)
IDEFICS3 = ProjectorType(("llama",), ("<image>",), _idefics3_settings, lambda layer: None)
