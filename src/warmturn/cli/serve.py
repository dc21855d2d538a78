"""`warmturn serve`"""

import gc
import logging
from pathlib import Path
from typing import Annotated

import typer

from warmturn.cli import options
from warmturn.cli.logs import logging_in_background
from warmturn.cli.options import option
from warmturn.errors import ConfigError
from warmturn.server.access import Access, read_keys
from warmturn.server.address import is_loopback, listen, url_of
from warmturn.settings import Settings, parse_size

log = logging.getLogger(__name__)


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id or a folder.")],
    host: Annotated[str, option("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("Server", "0 takes a free port.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[
        str | None, option("Server", "The model's name in replies.", show_default="MODEL")
    ] = None,
    drain_seconds: Annotated[
        float, option("Server", "How long running requests get at shutdown.", metavar="SECONDS")
    ] = 20,
    api_key: Annotated[
        list[str] | None,
        option(
            "Access",
            "A key that clients may send. Tenants share no cache. Repeat it for more.",
            metavar="[TENANT=]KEY",
            envvar="WARMTURN_API_KEY",
        ),
    ] = None,
    api_keys_file: Annotated[
        Path | None, option("Access", "A file with one such key on each line.", metavar="FILE")
    ] = None,
    metrics_key: Annotated[
        str | None,
        option("Access", "The key for /metrics.", metavar="KEY", envvar="WARMTURN_METRICS_KEY"),
    ] = None,
    device: Annotated[str, option("Model", "auto, or a torch device.")] = Settings.device,
    dtype: options.Dtype = Settings.dtype,
    quantization: Annotated[
        str | None, option("Model", "Narrow the weights at load: int8 or int4.")
    ] = Settings.quantization,
    kernels: Annotated[str, option("Model", "auto, torch, native or triton.")] = Settings.kernels,
    max_context: Annotated[
        int | None, option("Model", "The most tokens in a prompt and its reply.")
    ] = None,
    drop_attribution: Annotated[
        bool, option("Prompts", "Leave out Claude Code's attribution line, which varies.")
    ] = Settings.drop_attribution,
    system_in_place: Annotated[
        bool, option("Prompts", "Keep a system message in mid-conversation where it is.")
    ] = Settings.system_in_place,
    idle_prefill: Annotated[
        bool, option("Prompts", "While idle, prefill history that the template will rewrite.")
    ] = Settings.idle_prefill,
    device_cache: options.DeviceCache = None,
    host_cache: options.HostCache = None,
    kv_offloading_size: options.KvOffloadingSize = None,
    disk_cache: options.DiskCache = None,
    cache_dir: options.CacheDir = None,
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
) -> None:
    """Serve a model through the OpenAI and Anthropic APIs."""
    settings = Settings(
        device=device,
        dtype=dtype,
        quantization=quantization,
        kernels=kernels,
        device_cache=None if device_cache is None else parse_size(device_cache),
        host_cache=parse_size(options.host_budget(host_cache, kv_offloading_size) or 0),
        disk_cache=None if disk_cache is None else parse_size(disk_cache),
        cache_dir=cache_dir,
        max_context=max_context,
        step_tokens=step_tokens,
        decode_interval=decode_interval,
        speculate=speculate,
        draft_model=draft_model,
        draft_tokens=draft_tokens,
        max_running=max_running,
        max_queue=max_queue,
        queue_timeout=queue_timeout,
        policy=policy,
        record_trace=record_trace,
        drop_attribution=drop_attribution,
        system_in_place=system_in_place,
        idle_prefill=idle_prefill,
    )
    if not 0 <= drain_seconds <= 86400:
        raise ConfigError(f"--drain-seconds must be from 0 to 86400, not {drain_seconds}")
    access = Access(read_keys(api_key or (), api_keys_file), metrics_key)
    # The port comes first: a busy one should not cost a model's loading time.
    with listen(host, port) as listener, logging_in_background():
        url = url_of(listener)
        if not (access.keyed or is_loopback(listener)):
            log.warning(
                "listening at %s without an API key: whoever reaches it can use the model, and "
                "shares one cache and one page. Set --api-key",
                url,
            )
        from warmturn.api.service import Service
        from warmturn.server.run import Server

        name = served_model_name or model
        service = Service(model, settings)
        gc.freeze()  # or each full collection walks the libraries, and stalls every stream
        ready = f"{service.engine.summary}\nThe page is at {url}/\nServing {name} at {url}/v1"
        server = Server(service, name, access, drain_seconds)
        server.run_until_stopped(listener, lambda: typer.echo(ready, err=True))
