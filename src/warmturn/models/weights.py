"""Opens a checkpoint's tensors, and checks that the model takes all of them as they are."""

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

# By name: tensors, or safetensors' lazy readers of them.
Weights = Mapping[str, Any]

_FLOATS = ("F16", "BF16", "F32", "F64")
_MXFP4_EXPERTS = re.compile(r"\.experts\.(gate_up|down)_proj_(blocks|scales)$")
# Vision and audio towers with their projections, and multi-token-prediction heads.
_OTHER_NETWORKS = re.compile(
    r"((model|language_model|backbone)\.)*"
    r"(visual|(vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector|mtp)\."
)
# Older libraries saved these, which follow from the config.
_ROTARY_BUFFERS = re.compile(r"(rotary_emb\w*|pos_emb)\.(\w*inv_freq|cos_cached|sin_cached)$")
_IN_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.(.+)")
_OWN_KV = re.compile(r"self_attn\.[kv]_(proj|norm)\.(weight|bias)")
_NAMES_SHOWN = 8


def is_text_weight(name: str, config: Config) -> bool:
    """False for what published checkpoints carry that has no bearing on the text model's logits."""
    if _OTHER_NETWORKS.match(name) or _ROTARY_BUFFERS.search(name):
        return False
    if found := _IN_LAYER.search(name):
        layer, count = int(found[1]), config.text.num_hidden_layers
        # Some prediction heads are stored as more layers, which the config counts apart.
        if count <= layer < count + (getattr(config.text, "num_nextn_predict_layers", 0) or 0):
            return False
        # Gemma 4 ships keys' and values' weights even for the layers that borrow their KV.
        borrowing = getattr(config.text, "num_kv_shared_layers", 0) or 0
        if count - borrowing <= layer < count and _OWN_KV.fullmatch(found[2]):
            return False
    return True


@contextmanager
def open_weights(
    files: Sequence[Path], config: Config, wanted: Callable[[str], object]
) -> Iterator[Weights]:
    """Lazy readers of the `wanted` tensors. Quantised ones are refused, from the headers alone.

    The readers copy. Mapped weights would count twice once repacked, and change if their file did.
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


def check_loaded(folder: Path, weights: Weights, stock: Any, report: Mapping[str, Any]) -> None:
    """Refuse what transformers only warns of, or passes over. `report` is its loading info.

    It gives random numbers to weights that are missing or misshapen, and drops the tensors that it
    has no place for. Either way the model would run, and be wrong.
    """
    _refuse(folder, "missing", report["missing_keys"])
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    _refuse(folder, "not of the shape that the config gives", misshapen)

    sources = _sources(weights, stock)
    unused = [name for key in report["unexpected_keys"] for name in sources.get(key, [key])]
    # Its report leaves out whatever matches a family's own loose patterns for tensors to ignore.
    state = stock.state_dict()
    placeless = [name for key, names in sources.items() if key not in state for name in names]
    unused += [name for name in placeless if not _MXFP4_EXPERTS.search(name)]
    _refuse(folder, "not used by the model that the config describes", set(unused))

    conflicts = set()
    for first, *others in sources.values():
        if not all(_are_equal(weights[first], weights[other]) for other in others):
            conflicts.update([first, *others])
    _refuse(folder, "stored twice with different values", conflicts)


def _sources(weights: Weights, stock: Any) -> dict[str, list[str]]:
    """The checkpoint's names for each of transformers' own. Of several, it loads only one.

    A weight that is only put together from parts, as a stack of experts is, is left out.
    """
    conversions = getattr(stock, "_weight_conversions", ())  # a dequantised model keeps none
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    state = stock.state_dict()
    whole, parts = defaultdict(list), defaultdict(list)
    for name in weights:
        key, converter = rename_source_key(
            name, renamings, converters, stock.base_model_prefix, state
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
    """transformers would widen such a tensor without its scales, whatever the config declares."""
    narrow = {}
    for name, reader in weights.items():
        dequantised = config.quantization == "mxfp4" and _MXFP4_EXPERTS.search(name)
        if reader.get_dtype() not in _FLOATS and not dequantised:
            narrow[name] = reader.get_dtype()
    if narrow:
        # The rest of their modules' tensors are the scales and zero points.
        modules = {name.rpartition(".")[0] for name in narrow}
        names = [name for name in weights if name.rpartition(".")[0] in modules]
        types = ", ".join(sorted(set(narrow.values())))
        raise ModelError(
            f"weights in {folder} are quantised ({types}), which is not supported: "
            f"{_listed(names)}. Use the model's unquantised checkpoint"
        )


def _refuse(folder: Path, fault: str, names: Collection[str]) -> None:
    if names:
        raise ModelError(f"weights in {folder} are {fault}: {_listed(names)}")


def _listed(names: Collection[str]) -> str:
    """The first few names. One of each kind comes first, so that many layers hide no other kind."""
    first_of_kind: dict[str, str] = {}
    for name in sorted(names):
        first_of_kind.setdefault(re.sub(r"\d+", "", name), name)
    ordered = list(dict.fromkeys([*first_of_kind.values(), *sorted(names)]))
    return f"{', '.join(ordered[:_NAMES_SHOWN])} ({len(ordered)} in all)"
