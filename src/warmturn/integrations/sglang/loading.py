"""What SGLang was told about its model, as far as that changes state."""

import json
from typing import Any

from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_spec

from warmturn.store.keyed.checkpoint import Loading, Source

_SETTINGS = (
    *("dtype", "kv_cache_dtype", "indexer_kv_cache_dtype", "qsa_indexer_dtype"),
    *("quantization", "modelopt_quant", "quantize_and_serve", "json_model_override_args"),
    *("load_format", "model_impl", "model_config_parser", "custom_weight_loader"),
    *("training_free_loop", "inkling2_loop_num_passes", "inkling2_loop_share_cache"),
)
_PATHS = (
    *("quantization_param_path", "modelopt_checkpoint_restore_path", "rl_quant_profile"),
    *("decrypted_config_file", "decrypted_draft_config_file"),
)
_LOADER_PATHS = ("pack_path", "presharded_path")


def engine_loading() -> Loading:
    model, spec = get_model(), get_spec()
    settings: dict[str, Any] = {name: getattr(model, name) for name in _SETTINGS}
    settings["mamba_ssm_dtype"] = get_exec().mamba.mamba_ssm_dtype
    paths = {name: getattr(model, name) for name in _PATHS}
    settings["paths"] = [name for name, path in paths.items() if path]
    others = [Source(path) for path in paths.values() if path]
    extra = model.model_loader_extra_config
    extra = json.loads(extra) if isinstance(extra, str) else extra or {}
    others += [Source(extra[name]) for name in _LOADER_PATHS if extra.get(name)]
    settings["pattern"] = extra.get("pattern")  # it chooses among sharded files
    if draft := spec.speculative_draft_model_path:
        settings["draft"] = spec.speculative_algorithm, spec.speculative_draft_model_quantization
        others.append(Source(draft, spec.speculative_draft_model_revision, model.download_dir))
    # SGLang's keys cover only these adapters' names and paths. A later one gets a random id.
    for adapter in get_lora().lora_paths or ():
        if hasattr(adapter, "lora_path"):  # it stays as it was typed if LoRA is off
            others.append(Source(adapter.lora_path))
    return Loading(model.revision, model.download_dir, settings, others)
