"""Opens a checkpoint's tensors, and checks that the model uses every one of them unchanged."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from warmturn.errors import ModelError
from warmturn.models.config import Config

# Maps each name to a tensor, or to safetensors' lazy reader of it.
Weights = Mapping[str, Any]

_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")
_MXFP4_EXPERTS = re.compile(r"\.experts\.(gate_up|down)_proj_(blocks|scales)$")
# Vision and audio towers with their projections, and multi-token-prediction heads.
_OTHER_NETWORKS = re.compile(
    r"((model|language_model|backbone)\.)*"
    r"(visual|(vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector|mtp)\."
)
# Older libraries saved these buffers, but they can be computed from the config.
_ROTARY_BUFFERS = re.compile(r"(rotary_emb\w*|pos_emb)\.(\w*inv_freq|cos_cached|sin_cached)$")
_IN_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.(.+)")
_KV_WEIGHTS = re.compile(r"self_attn\.[kv]_(proj|norm)\.(weight|bias)")
_NAMES_SHOWN = 8


def is_text_weight(name: str, config: Config) -> bool:
    """Return whether a tensor affects the text model's logits. Checkpoints carry others too."""
    if _OTHER_NETWORKS.match(name) or _ROTARY_BUFFERS.search(name):
        return False
    if found := _IN_LAYER.search(name):
        layer = int(found[1])
        layer_count = config.text.num_hidden_layers
        # Some checkpoints store prediction heads as extra layers, which the config counts apart.
        prediction_layers = getattr(config.text, "num_nextn_predict_layers", 0) or 0
        if layer_count <= layer < layer_count + prediction_layers:
            return False
        # Gemma 4 ships K and V weights even for the last layers, which share earlier layers' KV.
        sharing_layers = getattr(config.text, "num_kv_shared_layers", 0) or 0
        shares_kv = layer_count - sharing_layers <= layer < layer_count
        if shares_kv and _KV_WEIGHTS.fullmatch(found[2]):
            return False
    return True


@contextmanager
def open_weights(
    files: Sequence[Path], config: Config, wanted: Callable[[str], object]
) -> Iterator[Weights]:
    """Yield lazy readers of the tensors whose names pass `wanted`.

    Quantised tensors are refused, which needs only the files' headers. The readers copy and do not
    map the file: a mapped weight would take memory twice once repacked, and change if its file did.
    """
    folder = files[0].parent
    weights: dict[str, Any] = {}
    conflicts = set()
    with ExitStack() as stack:
        for file in files:
            try:
                shard = stack.enter_context(safe_open(file, framework="pt", backend="pread"))
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot load the weights in {file}: {error}") from error
            for name in filter(wanted, shard.offset_keys()):
                reader = shard.get_slice(name)
                if name in weights and not _are_equal(weights[name], reader):
                    conflicts.add(name)
                weights[name] = reader
        _refuse_quantised(folder, weights, config)
        _refuse(folder, "stored twice with different values", conflicts)
        yield weights


def check_loaded(folder: Path, weights: Weights, hf_model: Any, report: Mapping[str, Any]) -> None:
    """Raise for the faults that transformers only warns of, or ignores.

    It fills weights that are missing or of the wrong shape with random numbers, and drops tensors
    that the model has no use for. Either way the model would run, and be wrong. `report` is the
    loading info from `from_pretrained`.
    """
    _refuse(folder, "missing", report["missing_keys"])
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    _refuse(folder, "not of the shape that the config gives", misshapen)

    sources = _checkpoint_names(weights, hf_model)
    unused: list[str] = []
    for key in report["unexpected_keys"]:
        unused += sources.get(key, [key])
    # The report omits whatever matches the family's own loose patterns of tensors to ignore, so
    # also look for tensors that have no parameter to go to.
    state = hf_model.state_dict()
    for key, names in sources.items():
        if key not in state:
            unused += [name for name in names if not _MXFP4_EXPERTS.search(name)]
    _refuse(folder, "not used by the model that the config describes", set(unused))

    conflicts = set()
    for first, *others in sources.values():
        if not all(_are_equal(weights[first], weights[other]) for other in others):
            conflicts.update([first, *others])
    _refuse(folder, "stored twice with different values", conflicts)


def _checkpoint_names(weights: Weights, hf_model: Any) -> dict[str, list[str]]:
    """Map each of transformers' names for a weight to the checkpoint's names for it.

    Where the checkpoint has several, transformers loads only one. A weight that is only assembled
    from parts, such as a stack of experts, is left out.
    """
    conversions = getattr(hf_model, "_weight_conversions", ())  # a dequantised model has none
    renamings = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in conversions if isinstance(rule, WeightConverter)]
    state = hf_model.state_dict()
    whole = defaultdict(list)
    parts = defaultdict(list)
    for name in weights:
        key, converter = rename_source_key(
            name, renamings, converters, hf_model.base_model_prefix, state
        )
        if key not in state and name in state:
            whole[name].append(name)
        elif converter and key in state:
            parts[key].append(name)
        else:
            whole[key].append(name)
    return {key: names + parts[key] for key, names in whole.items()}


def _are_equal(first: Any, second: Any) -> bool:
    return torch.equal(first[...].float(), second[...].float())


def _refuse_quantised(folder: Path, weights: Weights, config: Config) -> None:
    """Raise if any tensor is not a float of 16 bits or more, apart from gpt-oss's MXFP4 experts.

    transformers would convert such a tensor without its scales, whatever the config declares.
    """
    quantised_types = {}
    for name, reader in weights.items():
        will_dequantise = config.quantization == "mxfp4" and _MXFP4_EXPERTS.search(name)
        if reader.get_dtype() not in _FLOAT_TYPES and not will_dequantise:
            quantised_types[name] = reader.get_dtype()
    if quantised_types:
        # Also name the other tensors of those modules, which are the scales and zero points.
        modules = {name.rpartition(".")[0] for name in quantised_types}
        names = [name for name in weights if name.rpartition(".")[0] in modules]
        types = ", ".join(sorted(set(quantised_types.values())))
        raise ModelError(
            f"weights in {folder} are quantised ({types}), which is not supported: "
            f"{_listed(names)}. Use the model's unquantised checkpoint"
        )


def _refuse(folder: Path, fault: str, names: Collection[str]) -> None:
    """Raise if there are any `names`, saying that those weights have this fault."""
    if names:
        raise ModelError(f"weights in {folder} are {fault}: {_listed(names)}")


def _listed(names: Collection[str]) -> str:
    """Return a few of the names for a message, and their count.

    Names that differ only in their numbers are of one kind. One of each kind comes first, so that a
    fault in every layer does not crowd out the others.
    """
    first_of_kind: dict[str, str] = {}
    for name in sorted(names):
        first_of_kind.setdefault(re.sub(r"\d+", "", name), name)
    ordered = list(dict.fromkeys([*first_of_kind.values(), *sorted(names)]))
    return f"{', '.join(ordered[:_NAMES_SHOWN])} ({len(ordered)} in all)"
