"""The engine's flags, which `serve` and `worker` share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from warmturn.cli import options
from warmturn.cli.options import option
from warmturn.settings import Settings, parse_size


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these flags, in place of its `settings` parameter."""
    flags = inspect.signature(_settings).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]

    @wraps(command)
    def run(**given: Any) -> None:
        command(settings=_settings(**{name: given.pop(name) for name in flags}), **given)

    run.__signature__ = inspect.Signature([*own, *flags.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *flags.values())}
    return run


def _settings(
    device: Annotated[str, option("Model", "auto, or a torch device.")] = Settings.device,
    dtype: options.Dtype = Settings.dtype,
    quantization: Annotated[
        str | None, option("Model", "Narrow the weights at load: int8 or int4.")
    ] = Settings.quantization,
    kernels: Annotated[str, option("Model", "auto, torch, native or triton.")] = Settings.kernels,
    max_context: Annotated[
        int | None, option("Model", "The most tokens in a prompt and its reply.")
    ] = None,
    device_cache: options.DeviceCache = None,
    host_cache: options.HostCache = None,
    kv_offloading_size: options.KvOffloadingSize = None,
    disk_cache: options.DiskCache = None,
    cache_dir: options.CacheDir = None,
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
        str | None, option("Speculation", "Draft with this model, of the same tokenizer.")
    ] = None,
    draft_tokens: Annotated[
        int, option("Speculation", "The most drafts verified in one step.")
    ] = Settings.draft_tokens,
    max_running: Annotated[int, options.MAX_RUNNING] = Settings.max_running,
    max_queue: options.MaxQueue = Settings.max_queue,
    queue_timeout: options.QueueTimeout = Settings.queue_timeout,
    step_timeout: Annotated[
        float, option("Scheduling", "Seconds after which a step counts as hung.")
    ] = Settings.step_timeout,
) -> Settings:
    return Settings(
        device=device,
        dtype=dtype,
        quantization=quantization,
        kernels=kernels,
        device_cache=None if device_cache is None else parse_size(device_cache),
        host_cache=parse_size(options.host_budget(host_cache, kv_offloading_size) or 0),
        disk_cache=None if disk_cache is None else parse_size(disk_cache),
        cache_dir=cache_dir,
        remote_cache=remote_cache,
        kv_events=kv_events,
        max_context=max_context,
        step_tokens=step_tokens,
        decode_interval=decode_interval,
        speculate=speculate,
        draft_model=draft_model,
        draft_tokens=draft_tokens,
        max_running=max_running,
        max_queue=max_queue,
        queue_timeout=queue_timeout,
        step_timeout=step_timeout,
        policy=policy,
        record_trace=record_trace,
    )
