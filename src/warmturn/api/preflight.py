"""Finds the mistakes in the settings that show before a model is downloaded or loaded."""

import tempfile
from pathlib import Path

import torch

from warmturn.chat.prompt.source import read_template_file
from warmturn.engine.build import check_budgets
from warmturn.errors import ConfigError, ModelError
from warmturn.models.config import meta_model
from warmturn.models.drafters.loading import peek_drafter_config
from warmturn.models.files import peek_config
from warmturn.models.loading import require_experts, resolve_device
from warmturn.models.offload import require_offloading_device
from warmturn.models.sharding.sizes import require_tensor_parallel_size
from warmturn.ops.select import require_kernels
from warmturn.runner.devices import rank_devices
from warmturn.runner.meeting import require_ranks
from warmturn.settings import Settings, format_size, naming
from warmturn.store.disk import require_usable
from warmturn.store.remote.client import check_url
from warmturn.telemetry.trace_file import check_is_trace


def prepare_machine(settings: Settings) -> None:
    """Raise ConfigError if the settings cannot work on this machine. If they can, set its threads.

    Nothing is left behind: no folder, file or socket.
    """
    with naming("device"):
        device = resolve_device(settings.device)
    require_kernels(device, settings.kernels)
    require_ranks(settings)
    if settings.kv_cache_dtype == "fp8" and device.type == "mps":
        raise ConfigError("kv_cache_dtype is fp8, which torch lacks on Apple's GPU: give int8")
    if settings.weight_offload_size:
        require_offloading_device(device)
    _check_memory(settings, device)
    if settings.chat_template:
        with naming("chat_template"):
            read_template_file(settings.chat_template)
    if settings.cache_dir and settings.disk_cache != 0:
        with naming("cache_dir"):
            require_usable(settings.cache_dir)
    if settings.record_trace:
        with naming("record_trace"):
            _check_trace(settings.record_trace.expanduser())
    if settings.kv_events:
        with naming("kv_events"):
            _check_endpoint(settings.kv_events)
    if settings.remote_cache:
        with naming("remote_cache"):
            check_url(settings.remote_cache)
    if settings.threads:
        torch.set_num_threads(settings.threads)


def check_model(name: str, settings: Settings) -> None:
    """Raise if the settings do not suit the model's config, or if the draft model is missing.

    This downloads no weights, so it cannot check a GGUF model that is still only on the hub.
    """
    drafter = None
    if settings.draft_model:
        try:
            drafter = peek_drafter_config(str(settings.draft_model))
            if drafter is None:
                peek_config(str(settings.draft_model))
        except ModelError as error:
            raise ModelError(f"draft_model: {error}") from error
    has_limits = settings.max_context or settings.device_cache
    has_needs = drafter or settings.cpu_experts or settings.use_replayssm
    if not (has_limits or has_needs or settings.world_size > 1):
        return  # which saves a request to the hub
    if config := peek_config(name, settings.revision):
        if drafter:
            drafter.taps(config)
        require_tensor_parallel_size(config, settings.tensor_parallel_size)
        if settings.cpu_experts:
            require_experts(meta_model(config), name)
        check_budgets(config, resolve_device(settings.device).type, settings)


def _check_memory(settings: Settings, device: torch.device) -> None:
    on_host = {"host_cache": settings.host_cache}
    if device.type == "cpu":
        on_host["device_cache"] = settings.device_cache or 0
    elif device.type == "cuda" and settings.device_cache:
        gpus = rank_devices(settings)
        total = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus) * len(gpus)
        if settings.device_cache > total:
            names = " and ".join(map(str, gpus))
            raise ConfigError(f"device_cache exceeds the {format_size(total)} of {names}: lower it")
    size = sum(on_host.values())
    try:
        torch.empty(size, dtype=torch.uint8)  # memory that is never touched costs nothing
    except RuntimeError:
        largest = max(on_host, key=on_host.__getitem__)
        raise ConfigError(
            f"{largest}: there is no room for {format_size(size)} of cache in this machine's "
            "memory. Lower it, and keep more on disk with disk_cache"
        ) from None


def _check_trace(path: Path) -> None:
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
            return
        with path.open("r+b") as file:
            check_is_trace(path, file)
    except OSError as error:
        raise ConfigError(
            f"cannot record to {path}: {error.strerror or error}. Name a file in a folder that "
            "exists, and that you can write to"
        ) from error


def _check_endpoint(endpoint: str) -> None:
    try:
        import zmq
    except ImportError:
        raise ConfigError("KV events need the events extra: pip install pyzmq") from None
    try:
        with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
            socket.bind(endpoint)
    except zmq.ZMQError as error:
        raise ConfigError(
            f"cannot publish KV events at {endpoint}: {error}. Give a free "
            "address of this machine, such as tcp://127.0.0.1:5557"
        ) from None
