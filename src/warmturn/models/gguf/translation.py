"""Gives a GGUF model's config and weights as transformers would have them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type

from warmturn.errors import ModelError
from warmturn.models.advice import damaged, unsupported
from warmturn.models.checkpoint.tensors import Weights
from warmturn.models.gguf.architectures import ARCHITECTURES
from warmturn.models.gguf.architectures.common import Architecture
from warmturn.models.gguf.description import Description
from warmturn.models.gguf.file import GgufModel, open_gguf
from warmturn.models.gguf.header import GgufTensor
from warmturn.models.gguf.layer import Layer, Value, renamed
from warmturn.models.gguf.rope import DIVISORS
from warmturn.models.gguf.sources import read_floats, report_widened, source_of, with_scales
from warmturn.ops.weights import Weight

_EMBEDDING = "token_embd.weight"
_IN_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,8})\.(.+)")
# These scales are for quantising activations and KV, which warmturn does in its own way.
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")
# The converter keeps routers as float32, whatever type it is asked for.
_ROUTERS = ("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight")
# The activations of these outgrow float16. They were published in bfloat16, and llama.cpp, which
# has float32 activations, runs their F16 files.
_OVERFLOW_FLOAT16 = ("gemma3", "gemma4", "gpt-oss")
# Tensors outside the layers go through an architecture's steps as a layer with this index.
_OUTSIDE = -1
_NAMES_SHOWN = 8


def read_gguf_config(path: Path) -> dict[str, Any]:
    """Return what the model's config.json would hold, or raise if it is not supported."""
    model = open_gguf(path)
    name, architecture = architecture_of(model)
    if _EMBEDDING not in model.tensors:
        raise damaged(f"{model.path} is not a whole model: it lacks {_EMBEDDING}")
    file = Description(model, name)
    shared = {
        "dtype": _dtype(model, name),
        "hidden_size": file.integer("embedding_length"),
        "max_position_embeddings": file.integer("context_length"),
        "num_hidden_layers": file.layer_count,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "vocab_size": model.tensors[_EMBEDDING].shape[0],
        "bos_token_id": model.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": model.metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }
    try:
        own = architecture.config(file)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise unsupported(
            f"{model.path} does not describe a valid {name} model: {error}"
        ) from error
    file.refuse_unread()
    return shared | own


def read_gguf_weights(path: Path, text_config: Any) -> Weights:
    """Return the weights by transformers' names. Only small tensors are read yet."""
    model = open_gguf(path)
    _, architecture = architecture_of(model)
    layer_count = text_config.num_hidden_layers
    stored_layers = layer_count + _prediction_layer_count(model)
    weights: dict[str, Value] = {}
    unknown = []
    for index, tensors in _by_layer(model).items():
        is_prediction_head = layer_count <= index < stored_layers
        if is_prediction_head and not (architecture.head_names and index == layer_count):
            continue
        try:
            layer = Layer(index, _opened(tensors))
            architecture.restore(layer, text_config)
        except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
            place = "outside its layers" if index == _OUTSIDE else f"of layer {index}"
            raise unsupported(
                f"{model.path} has tensors {place} that do not fit its metadata: {error}"
            ) from error
        names = _names(architecture, index, is_prediction_head)
        for name, value in layer.tensors.items():
            if (new_name := renamed(name, names)) and new_name not in weights:
                weights[new_name] = value
            elif not is_prediction_head:
                unknown.append(name if index == _OUTSIDE else f"blk.{index}.{name}")
    if unknown:
        raise unsupported(
            f"{model.path} has tensors that a {text_config.model_type} model does not use: "
            f"{', '.join(unknown[:_NAMES_SHOWN])} ({len(unknown)} in all)"
        )
    report_widened(model.tensors.values())
    return weights


def architecture_of(model: GgufModel) -> tuple[str, Architecture]:
    name = str(model.metadata.get("general.architecture"))
    if name not in ARCHITECTURES:
        raise ModelError(
            f"{model.path} has the architecture {name!r}, which is not supported; "
            f"these are: {', '.join(sorted(ARCHITECTURES))}"
        )
    return name, ARCHITECTURES[name]


def _prediction_layer_count(model: GgufModel) -> int:
    name, _ = architecture_of(model)
    return Description(model, name).integer("nextn_predict_layers", 0)


def _dtype(model: GgufModel, architecture: str) -> str:
    matrices = [tensor for tensor in model.tensors.values() if _is_matrix(tensor)]
    types = {matrix.type for matrix in matrices if not matrix.name.endswith(_ROUTERS)}
    if types == {Type.F32}:
        return "float32"
    is_float16 = types == {Type.F16} and architecture not in _OVERFLOW_FLOAT16
    return "float16" if is_float16 else "bfloat16"


def _is_matrix(tensor: GgufTensor) -> bool:
    """Convolutions, grouped norms and experts' biases have several dimensions too."""
    is_small = re.search(r"conv1d|\.conv\.|norm", tensor.name)
    return tensor.name.endswith(".weight") and len(tensor.shape) in (2, 3) and not is_small


def _by_layer(model: GgufModel) -> dict[int, dict[str, GgufTensor]]:
    layers: dict[int, dict[str, GgufTensor]] = defaultdict(dict)
    for name, tensor in model.tensors.items():
        if name == DIVISORS or name.endswith(_ACTIVATION_SCALES):
            continue
        if found := _IN_LAYER.fullmatch(name):
            layers[int(found[1])][found[2]] = tensor
        else:
            layers[_OUTSIDE][name] = tensor
    return layers


def _opened(tensors: Mapping[str, GgufTensor]) -> dict[str, Value]:
    """Return matrices as weights that are not read yet, and other tensors as floats."""
    small = {name: read_floats(t) for name, t in tensors.items() if not _is_matrix(t)}
    matrices: dict[str, Value] = {}
    for name, tensor in tensors.items():
        if _is_matrix(tensor):
            source = source_of(tensor)
            # NVFP4's second scale, of which each matrix has one, is a tensor of its own.
            scale = name.removesuffix(".weight") + ".scale"
            if tensor.type == Type.NVFP4 and scale in small:
                source = with_scales(source, small.pop(scale))
            matrices[name] = Weight.of(source)
    return matrices | small


def _names(architecture: Architecture, index: int, is_prediction_head: bool) -> dict[str, str]:
    """Map the GGUF names within a layer to the full names that transformers has."""
    if index == _OUTSIDE:
        return dict(architecture.model_names)
    start = "mtp.layers.0" if is_prediction_head else f"model.layers.{index}"
    names = {name: f"{start}.{new_name}" for name, new_name in architecture.layer_names.items()}
    return names | dict(architecture.head_names) if is_prediction_head else names
