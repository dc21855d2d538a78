"""What vLLM was told about its model, as far as that changes state."""

import inspect
from typing import Any

from vllm.config import VllmConfig

from warmturn.store.keyed.checkpoint import Loading, Source

_MODEL = (
    *("dtype", "quantization", "quantization_config", "disable_sliding_window"),
    *("model_weights", "model_impl", "model_class_overrides", "code_revision", "convert"),
)
_CACHE = (
    *("cache_dtype", "kv_cache_dtype_skip_layers", "mamba_cache_dtype", "mamba_ssm_cache_dtype"),
    "kv_sharing_fast_prefill",
)
_LOAD = ("load_format", "ignore_patterns")
_NOT_CONTENT = ("_name_or_path", "_commit_hash", "transformers_version")


def engine_loading() -> Loading:
    config = _engine_config()
    if config is None:
        return Loading()
    model, load = config.model_config, config.load_config
    settings = {
        "model": _model_settings(model),
        "cache": _fields(config.cache_config, _CACHE),
        "load": _fields(load, _LOAD),
        "pattern": load.model_loader_extra_config.get("pattern"),  # of sharded files
        "attention": config.attention_config.backend,
    }
    others = []
    if uri := _tensorizer_uri(load.model_loader_extra_config):
        # One file for each rank, if the name has a place for its number.
        ranks = range(config.parallel_config.tensor_parallel_size)
        others += [Source(uri % rank) for rank in ranks] if "%0" in uri else [Source(uri)]
    if draft := config.speculative_config and config.speculative_config.draft_model_config:
        settings["draft"] = _model_settings(draft)
        others.append(Source(draft.model, _revision(draft), load.download_dir))
    return Loading(_revision(model), load.download_dir, settings, others)


def _engine_config() -> Any:
    """vLLM gives a tier only the model's name, but the connector that builds it has the rest."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(config := frame.f_locals.get("vllm_config"), VllmConfig):
            return config
        frame = frame.f_back
    return None  # no engine is building it


def _model_settings(model: Any) -> dict[str, Any]:
    """The config is the one in force, with `--hf-overrides` and `--hf-config-path` applied."""
    settings = _fields(model, _MODEL)
    settings["config"] = _content(model.hf_config.to_dict())
    if "longrope" in repr(settings["config"]):
        settings["max_model_len"] = model.max_model_len  # it chooses the rotary factors
    if model.multimodal_config:
        settings["processor"] = model.multimodal_config.mm_processor_kwargs
    return settings


def _content(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _content(value) for key, value in config.items() if key not in _NOT_CONTENT}


def _fields(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names}


def _revision(model: Any) -> str | None:
    """The commit, if vLLM has resolved one."""
    revision = getattr(model.revision, "resolved", model.revision)
    return str(revision) if revision else None


def _tensorizer_uri(extra: Any) -> str | None:
    options = extra.get("tensorizer_config", extra)
    uri = options.get("tensorizer_dir") or options.get("tensorizer_uri")
    return str(uri) if uri else None
