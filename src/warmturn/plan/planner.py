"""Puts a model's config, the types of its state and its GPUs together."""

import re
from dataclasses import replace
from typing import NamedTuple, cast, get_args

from warmturn.core.spec import DType, StateClass, StateSpec
from warmturn.errors import ConfigError, ModelError
from warmturn.models.config import Config, meta_model, parse_config
from warmturn.models.layers import replace_mixers
from warmturn.models.shape import Cost, cost_of, spec_from
from warmturn.models.sharding.sizes import tensor_parallel_sizes
from warmturn.ops.backend import Backend
from warmturn.plan.architecture import Architecture, Weights, read_architecture
from warmturn.plan.gpus import Gpu
from warmturn.plan.kv_types import AUTO, FP8, INT8, KvType, find_kv_type
from warmturn.plan.mixer import Storage
from warmturn.plan.plan import Plan
from warmturn.plan.source import Source, read_source
from warmturn.plan.split import Placement, summed_split
from warmturn.settings import Settings, parse_dtype
from warmturn.sim.machine import Shape, SparseCost

_DEFAULT_UTILIZATION = 0.92  # vLLM's
_ASSUMED_CONTEXT = 2**17  # if a config does not give its own
_MAIN_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "kv_lora_rank")
_QUANTIZED_NAME = re.compile(r"(nv|mx)?fp[48]|awq|gptq|int[48]", re.IGNORECASE)


class _Served(NamedTuple):
    config: Config
    cost: Cost


def plan_model(
    model: str,
    revision: str | None = None,
    dtype: str = "auto",
    kv_cache_dtype: str = "auto",
    snapshot_dtype: str = "auto",
    tensor_parallel_size: int = 1,
    gpu: Gpu | None = None,
    utilization: float | None = None,
    layer_split: int = 1,
) -> Plan:
    """Return the plan for a hub id, a folder, a GGUF file or a config.json."""
    dtype = parse_dtype(dtype)
    _check_settings(dtype, kv_cache_dtype, snapshot_dtype, gpu, utilization)
    source = read_source(model, revision)
    try:
        # This comes first, since it refuses sizes that would take transformers for ever to build.
        architecture = read_architecture(source.config, source.quantization, allow_unread=True)
        served = _as_served(source)
        # With code of its own, a checkpoint may give a meaning to fields that the server ignores.
        if served is None or architecture.config.anywhere("auto_map"):
            architecture.config.refuse_unread_fields()
    except ModelError as error:
        raise ModelError(f"cannot plan {source.path}: {error}") from None
    _check_ranks(architecture, served, tensor_parallel_size)
    if layer_split < 1:
        raise ConfigError(f"--layer-split must be at least 1, not {layer_split}")
    notes = _notes(source, architecture)
    if dtype == "auto":
        dtype = served.config.dtype(dtype) if served else architecture.saved_dtype
        if dtype == "float32":
            notes += ("It runs in float32, as in warmturn. For vLLM, give --dtype bfloat16.",)
    storage = Storage(
        cast(DType, dtype), architecture.kv_type(kv_cache_dtype), tensor_parallel_size
    )
    weights = architecture.weights(storage.dtype)
    if served:
        requested = find_kv_type(kv_cache_dtype)
        spec, copies = _own_state(served.config, architecture, storage, requested)
        shape = Shape(model, spec, *served.cost, sparse=_sparse_cost(architecture, storage))
        context = served.config.context_length
    else:
        shape = _unserved_shape(model, architecture, storage)
        copies = 1
        context = architecture.config.fields.count("max_position_embeddings") or _ASSUMED_CONTEXT
    unsplit = shape.spec.narrowed(snapshot_dtype=snapshot_dtype)
    broadcasts_kv = all(mixer.broadcasts_kv for mixer in architecture.mixers)
    placement = Placement(unsplit, copies, layer_split, context, shape.is_served, broadcasts_kv)
    shape = replace(
        shape,
        spec=placement.summed,
        is_float32=storage.dtype == "float32",
        engine_spec=summed_split(architecture.state(storage), layer_split),
        ranks=storage.ranks,
        layer_split=layer_split,
        broadcasts_kv=broadcasts_kv,
    )
    if weights and architecture.quantization.name:
        shape = replace(shape, weight_bytes=weights.active)
    if source.weight_bytes:
        weights = Weights(source.weight_bytes, 0, 0)
    utilization = utilization or _DEFAULT_UTILIZATION
    return Plan(shape, architecture, storage, placement, weights, gpu, utilization, notes)


def _check_settings(
    dtype: str, kv_cache_dtype: str, snapshot_dtype: str, gpu: Gpu | None, utilization: float | None
) -> None:
    if dtype not in ("auto", *get_args(DType)):
        raise ConfigError(f"dtype must be auto, {', '.join(get_args(DType))}, not {dtype!r}")
    find_kv_type(kv_cache_dtype)
    Settings(snapshot_dtype=snapshot_dtype)
    if utilization is not None and gpu is None:
        raise ConfigError(
            "--gpu-memory-utilization is a share of a GPU's memory, so it needs --gpu"
        )
    if utilization is not None and not 0 < utilization <= 1:
        raise ConfigError(
            f"--gpu-memory-utilization must be above 0 and at most 1, not {utilization}"
        )


def _check_ranks(architecture: Architecture, served: _Served | None, ranks: int) -> None:
    if ranks < 1:
        raise ConfigError(f"--tensor-parallel-size must be at least 1, not {ranks}")
    try:
        architecture.state(Storage("bfloat16", AUTO, ranks))
    except ConfigError as error:
        counts = ", ".join(map(str, architecture.rank_counts()))
        message = f"{error}: --tensor-parallel-size can be {counts}"
        if served and ranks in tensor_parallel_sizes(served.config):
            message += (
                ". That is the limit of vLLM, which a plan compares with. warmturn serve "
                f"replicates them, and does run on {ranks}"
            )
        raise ConfigError(message) from None


def _as_served(source: Source) -> _Served | None:
    """Return the config and the cost that `warmturn serve` would have, if it serves the model."""
    try:
        config = parse_config(source.config, source.path)
        hf_model = meta_model(config)
        cost = cost_of(hf_model, config)
        replace_mixers(hf_model, config.family, Backend())  # these refuse some sizes too
        return _Served(config, cost)
    except ModelError:
        return None


def _unserved_shape(name: str, architecture: Architecture, storage: Storage) -> Shape:
    return Shape(
        name,
        architecture.state(storage),
        architecture.active_parameters,
        sum(mixer.pair_flops for mixer in architecture.mixers),
        is_served=False,
        sparse=_sparse_cost(architecture, storage),
    )


def _own_state(
    config: Config, architecture: Architecture, storage: Storage, requested: KvType
) -> tuple[StateSpec, int]:
    """Return the state as `warmturn serve` keeps it, and how many ranks have that much.

    So a replay has the server's layout. Unlike vLLM, the server does not take the type of KV from
    the checkpoint.
    """
    is_own_type = requested in (AUTO, FP8, INT8)
    if is_own_type and (storage.ranks == 1 or storage.ranks in tensor_parallel_sizes(config)):
        spec = spec_from(config, storage.dtype, storage.ranks)
        return spec.narrowed(requested.name), storage.ranks
    # The server has no such mode, so this is what it would keep.
    if is_own_type:
        spec = architecture.state(replace(storage, kv_type=AUTO)).narrowed(requested.name)
    else:
        spec = architecture.state(storage)
    parts = (
        replace(part, dtype="float32") if part.kind is StateClass.RECURRENT else part
        for part in spec.parts
    )
    return replace(spec, parts=tuple(parts)), 1


def _sparse_cost(architecture: Architecture, storage: Storage) -> SparseCost | None:
    selected_flops = sum(mixer.selected_flops for mixer in architecture.mixers)
    if not selected_flops:
        return None
    index_bytes = sum(
        part.nbytes
        for mixer in architecture.mixers
        for part in mixer.parts(storage)
        if part.kind is StateClass.FULL and (part.name == "index" or not mixer.selected_flops)
    )
    return SparseCost(index_bytes, selected_flops)


def _notes(source: Source, architecture: Architecture) -> tuple[str, ...]:
    notes = []
    if not architecture.config.is_known:
        notes.append(
            "The family is not known, so its state is as its layer_types declare, "
            "and its weights are a rough estimate."
        )
    if unread := architecture.config.unread_fields():
        notes.append(f"The family's code is taken to ignore {', '.join(map(repr, unread))}.")
    fields = architecture.config.fields
    if fields.get("engram_layer_ids"):
        notes.append("Its Engram tables are not counted as weights: vLLM keeps them in RAM.")
    left_out = [
        name for name in _MAIN_SIZES if name in fields.defaults.keys() - fields.given.keys()
    ]
    if left_out:
        notes.append(f"The config has no {' or '.join(left_out)}: the family's default is used.")
    named = _QUANTIZED_NAME.search(source.path.name)
    if named and not (architecture.quantization.name or source.weight_bytes):
        notes.append(
            f"The file's name says {named[0]}, but the weights count as unquantised: "
            "it has no quantization_config, and no hf_quant_config.json lies beside it."
        )
    return tuple(notes)
