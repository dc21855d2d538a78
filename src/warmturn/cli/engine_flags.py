"""The engine's flags, which `serve`, `worker` and `fleet` share."""

import inspect
import json
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from warmturn.cli import options
from warmturn.cli.options import option, size_of, tokens_of
from warmturn.errors import ConfigError
from warmturn.settings import Settings, lmcache_url, offloads_to_lmcache, parse_kv_cache_dtype

# llama.cpp's and vLLM's ways to ask for the default context, and llama.cpp's for every CPU.
_DEFAULT_CONTEXT = ("0", "-1", "auto")
_ALL_CPUS = (0, -1)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that it takes the engine's flags, and is given them as its `settings`.

    Typer reads a command's flags from its signature. So the wrapper's signature has the command's
    other parameters, followed by those of `_build_settings`.
    """
    engine_flags = inspect.signature(_build_settings).parameters
    command_parameters = inspect.signature(command).parameters.values()
    parameters = [parameter for parameter in command_parameters if parameter.name != "settings"]
    parameters += engine_flags.values()

    @wraps(command)
    def run(**arguments: Any) -> None:
        engine_arguments = {name: arguments.pop(name) for name in engine_flags}
        command(settings=_build_settings(**engine_arguments), **arguments)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def flags_for(settings: Settings) -> list[str]:
    """Return the flags that give another process these settings, but for the remote cache's URL.

    That may hold a password, and so must not be seen in the process list.
    """
    flags = []
    for name in inspect.signature(_build_settings).parameters:
        value = getattr(settings, name, None)
        if name == "remote_cache" or value == getattr(Settings, name, None):
            continue
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif name == "mm_processor_kwargs":
            flags.append(f"--{flag}={json.dumps(value)}")
        else:
            flags.append(f"--{flag}={value}")
    return flags


def _cpu_count() -> int:
    """Return how many logical CPUs this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _build_settings(
    revision: options.Revision = None,
    device: Annotated[str, option("Model", "auto, or a torch device.")] = Settings.device,
    dtype: options.Dtype = Settings.dtype,
    quantization: Annotated[
        str | None, option("Model", "Narrow the weights at load: int8 or int4.")
    ] = Settings.quantization,
    kernels: Annotated[str, option("Model", "auto, torch, native or triton.")] = Settings.kernels,
    threads: Annotated[
        int | None, option("Model", "CPU threads. -1 is one for each CPU.", "--threads", "-t")
    ] = None,
    weight_offload: Annotated[
        str | None, option("Model", "How a GPU gets offloaded weights: auto, uva or prefetch.")
    ] = None,
    weight_offload_size: Annotated[
        str | None,
        option("Model", "GPU memory to save by keeping weights in host RAM.", metavar="SIZE"),
    ] = None,
    cpu_experts: Annotated[
        bool,
        option("Model", "Keep the experts in host RAM, and run them on the CPU.", "--cpu-experts"),
    ] = Settings.cpu_experts,
    use_replayssm: Annotated[
        bool,
        option("Model", "In decode, write recurrent state only now and then.", "--use-replayssm"),
    ] = Settings.use_replayssm,
    enforce_eager: Annotated[
        bool, option("Model", "Capture no CUDA graphs.", "--enforce-eager")
    ] = Settings.enforce_eager,
    language_model_only: Annotated[
        bool,
        option("Model", "Load no vision tower, and serve only text.", "--language-model-only"),
    ] = Settings.language_model_only,
    mmproj: Annotated[
        Path | None, option("Model", "A GGUF model's projector, for images.", metavar="FILE")
    ] = None,
    mm_processor_kwargs: Annotated[
        str | None,
        option("Model", "Settings of the image processor, such as max_pixels.", metavar="JSON"),
    ] = None,
    max_context: Annotated[
        str | None, option("Model", "The most tokens in a prompt and its reply.", metavar="TOKENS")
    ] = None,
    tensor_parallel_size: Annotated[
        int, option("Ranks", "Share out each layer's weights and state among this many devices.")
    ] = Settings.tensor_parallel_size,
    layer_split: Annotated[
        int, option("Ranks", "Divide prefill among this many devices, and the KV by layer.")
    ] = Settings.layer_split,
    rank_address: Annotated[
        str, option("Ranks", "Where the ranks listen for each other.", metavar="IP")
    ] = Settings.rank_address,
    device_cache: options.DeviceCache = None,
    host_cache: options.HostCache = None,
    kv_offloading_size: options.KvOffloadingSize = None,
    kv_offloading_backend: Annotated[
        str | None,
        option("Cache", "As in vLLM: native is host RAM, and lmcache is an LMCache server."),
    ] = None,
    disk_cache: options.DiskCache = None,
    cache_dir: options.CacheDir = None,
    packed_cache: Annotated[
        str | None,
        option("Cache", "Disk space for packed weights. 0 turns it off.", metavar="SIZE"),
    ] = None,
    pack: Annotated[str, options.PACK] = Settings.pack,
    kv_cache_dtype: Annotated[
        str, option("Cache", "Keep KV as fp8 or int8, which is approximate.")
    ] = Settings.kv_cache_dtype,
    snapshot_dtype: Annotated[
        str, option("Cache", "Keep recurrent snapshots as int8, which is approximate.")
    ] = Settings.snapshot_dtype,
    remote_cache: options.RemoteCache = None,
    kv_events: Annotated[
        str | None, option("Cache", "Publish KV events at this ZMQ address.", metavar="ENDPOINT")
    ] = None,
    policy: Annotated[str, option("Cache", "What to evict: default or lru.")] = Settings.policy,
    record_trace: Annotated[
        Path | None,
        option("Cache", "Add hashes and timing, never text, to a trace.", metavar="FILE"),
    ] = None,
    step_tokens: options.StepTokens = None,
    decode_interval: Annotated[int, options.DECODE_INTERVAL] = Settings.decode_interval,
    speculate: Annotated[
        str | None, option("Speculation", "Draft by ngram lookup, or the checkpoint's mtp head.")
    ] = None,
    draft_model: Annotated[
        str | None, option("Speculation", "Draft with this trained drafter or small model.")
    ] = None,
    draft_tokens: Annotated[
        int, option("Speculation", "The most drafts verified in one step.")
    ] = Settings.draft_tokens,
    scheduling: Annotated[
        str, option("Scheduling", "Whose request starts next: by sessions, or fcfs.")
    ] = Settings.scheduling,
    async_scheduling: Annotated[
        bool | None,
        option("Scheduling", "Schedule a step while the last one runs. It is on for a GPU."),
    ] = Settings.async_scheduling,
    max_running: Annotated[int, options.MAX_RUNNING] = Settings.max_running,
    max_queue: options.MaxQueue = Settings.max_queue,
    queue_timeout: options.QueueTimeout = Settings.queue_timeout,
    step_timeout: Annotated[
        float, option("Scheduling", "Seconds after which a step counts as hung.")
    ] = Settings.step_timeout,
) -> Settings:
    if max_context and max_context.lower() in _DEFAULT_CONTEXT:
        max_context = None
    if offloads_to_lmcache(kv_offloading_backend):
        remote_cache = lmcache_url(remote_cache, kv_offloading_size)
    else:
        host_cache = options.host_budget(host_cache, kv_offloading_size)
    return Settings(
        revision=revision,
        device=device,
        dtype=dtype,
        quantization=quantization,
        kernels=kernels,
        threads=_cpu_count() if threads in _ALL_CPUS else threads,
        weight_offload=weight_offload,
        weight_offload_size=size_of("weight_offload_size", weight_offload_size or None) or 0,
        cpu_experts=cpu_experts,
        tensor_parallel_size=tensor_parallel_size,
        layer_split=layer_split,
        rank_address=rank_address,
        use_replayssm=use_replayssm,
        enforce_eager=enforce_eager,
        language_model_only=language_model_only,
        mmproj=mmproj,
        mm_processor_kwargs=_json_of("mm_processor_kwargs", mm_processor_kwargs),
        device_cache=size_of("device_cache", device_cache),
        host_cache=size_of("host_cache", host_cache or None) or 0,
        disk_cache=size_of("disk_cache", disk_cache),
        cache_dir=cache_dir,
        packed_cache=size_of("packed_cache", packed_cache),
        pack=pack,
        kv_cache_dtype=parse_kv_cache_dtype(kv_cache_dtype),
        snapshot_dtype=snapshot_dtype,
        remote_cache=remote_cache,
        kv_events=kv_events,
        max_context=tokens_of("max_context", max_context),
        step_tokens=tokens_of("step_tokens", step_tokens),
        decode_interval=decode_interval,
        speculate=speculate,
        draft_model=draft_model,
        draft_tokens=draft_tokens,
        scheduling=scheduling,
        async_scheduling=async_scheduling,
        max_running=max_running,
        max_queue=max_queue,
        queue_timeout=queue_timeout,
        step_timeout=step_timeout,
        policy=policy,
        record_trace=record_trace,
    )


def _json_of(name: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid JSON: {error}") from None
