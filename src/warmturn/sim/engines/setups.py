"""Turns a sweep's setups into those that vLLM or SGLang could run, or says why they could not."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, cast

from warmturn.core.spec import DType, StateClass, StateSpec
from warmturn.errors import ConfigError
from warmturn.sim.machine import Shape
from warmturn.sim.setup import ENGINES, EngineOptions, Setup

# What both engines do on a GPU of 80 GB, unless the flags say otherwise.
_LIMITS = {"step_tokens": 8192, "max_running": 1024}
_OPTION_OWNERS = {
    "block_size": ("vllm",),
    "mamba_full_memory_ratio": ("sglang",),
    "swa_full_tokens_ratio": ("sglang",),
    "mamba_ssm_dtype": ("vllm", "sglang"),
}
_NO_LAYER_SPLIT = {
    "vllm": "vLLM does not split layers in this way",
    "sglang": "SGLang splits layers only on workers that never decode",
}


def check_flags(policies: Sequence[str], options: EngineOptions, ours: Mapping[str, Any]) -> None:
    """Refuse a flag that no policy would heed. `ours` has those that only warmturn has."""
    for name, value in asdict(options).items():
        owners = _OPTION_OWNERS[name]
        if value is not None and set(owners).isdisjoint(policies):
            raise ConfigError(
                f"{_flag(name)} is for the model of another engine: "
                f"add {' or '.join(owners)} to --policy"
            )
    if policies and all(policy in ENGINES for policy in policies):
        for name, value in ours.items():
            if value is not None:
                raise ConfigError(
                    f"{_flag(name)} is warmturn's own, and does nothing under --policy "
                    f"{','.join(policies)}: leave it out, or add default to --policy"
                )


def check_setup(setup: Setup, shape: Shape) -> None:
    """Refuse a deployment that the engine cannot be."""
    if not can_run(setup):
        raise ConfigError(
            f"{ENGINES[setup.policy]} reaches its disk only through RAM: "
            "give --host-cache too, or --disk-cache 0"
        )
    if setup.policy in ENGINES and shape.layer_split > 1:
        raise ConfigError(
            f"{_NO_LAYER_SPLIT[setup.policy]}, so --policy {setup.policy} cannot have "
            "--layer-split: simulate it in a run of its own, with --tensor-parallel-size "
            f"{shape.ranks * shape.layer_split} for the same GPUs"
        )
    if setup.policy == "sglang" and "kv_cache_int8" in shape.spec.approximations:
        raise ConfigError("SGLang has no int8 KV: give --kv-cache-dtype fp8 or auto")


def engine_state(shape: Shape, options: EngineOptions) -> StateSpec:
    """Return the state as the engines keep it.

    A scan's state is float32 unless the options say otherwise, as it is in warmturn and SGLang.
    For some models vLLM's default is the model's type, which rounds that state at every step.
    """
    spec = shape.engine_spec or shape.spec
    dtype = cast(DType, options.mamba_ssm_dtype or "float32")
    parts = (replace(part, dtype=dtype) if part.name == "scan" else part for part in spec.parts)
    return replace(spec, parts=tuple(parts))


def can_run(setup: Setup) -> bool:
    return setup.policy not in ENGINES or bool(setup.host_cache) or not setup.disk_cache


def adapt(
    setups: Sequence[Setup], options: EngineOptions, limits: Mapping[str, Any], shape: Shape
) -> list[Setup]:
    """Give the engines' setups their own defaults. `limits` has those that the flags gave.

    A combination with disk and no RAM is left out, unless the engine then has none left.
    """
    adapted = []
    for setup in setups:
        if setup.policy in ENGINES:
            own = {name: limits.get(name, default) for name, default in _LIMITS.items()}
            own |= {"scheduling": "fcfs", "decode_interval": 0, "pack": "none", "pack_ratio": None}
            adapted.append(replace(setup, engine=options, **own))
        else:
            adapted.append(setup)
    runnable = list(dict.fromkeys(filter(can_run, adapted)))
    policies = {setup.policy for setup in runnable}
    for setup in adapted:
        if can_run(setup) or setup.policy not in policies:
            check_setup(setup, shape)
    return runnable


def notes(setups: Sequence[Setup], options: EngineOptions, shape: Shape) -> list[str]:
    """Return sentences on the assumptions that matter most to the engines' results."""
    policies = {setup.policy for setup in setups}
    spec = shape.engine_spec or shape.spec
    scans = {part.dtype for part in spec.parts if part.name == "scan"} - {"float32"}
    is_hybrid = spec.of(StateClass.RECURRENT) and len({part.kind for part in spec.parts}) > 1
    sentences = []
    if "vllm" in policies and scans and options.mamba_ssm_dtype is None:
        dtype = min(scans)
        sentences.append(
            "vLLM is given float32 recurrent state, as warmturn has. Its default for this model is "
            f"{dtype}, which is less exact and hits more: add --mamba-ssm-dtype {dtype} for that."
        )
    if "sglang" in policies and is_hybrid and options.mamba_full_memory_ratio is None:
        sentences.append(
            "SGLang is given a tenth of its memory for recurrent state, or more if its running "
            "requests need that. Its default is nearly half, which suits short prompts: "
            "add --mamba-full-memory-ratio 0.9 for that."
        )
    has_two_kv_pools = spec.of(StateClass.WINDOW) and spec.of(StateClass.FULL)
    if "sglang" in policies and has_two_kv_pools and options.swa_full_tokens_ratio is None:
        sentences.append(
            "SGLang has its default --swa-full-tokens-ratio of 0.8. With long prompts, a lower one "
            "may hit much more."
        )
    for policy in dict.fromkeys(setup.policy for setup in setups if not can_run(setup)):
        sentences.append(
            f"{ENGINES[policy]} cannot have a disk without RAM, so it has no such run."
        )
    return sentences


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
