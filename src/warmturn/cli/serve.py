"""`warmturn serve`"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from warmturn.cli import options
from warmturn.cli.options import option
from warmturn.server.address import listen, url_of
from warmturn.settings import Settings, parse_size


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id or a folder.")],
    host: Annotated[str, option("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("Server", "0 takes a free port.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[
        str | None, option("Server", "The model's name in replies.", show_default="MODEL")
    ] = None,
    device: Annotated[str, option("Model", "auto, or a torch device.")] = Settings.device,
    dtype: options.Dtype = Settings.dtype,
    max_context: Annotated[
        int | None, option("Model", "The most tokens in a prompt and its reply.")
    ] = None,
    device_cache: options.DeviceCache = None,
    host_cache: options.HostCache = None,
    kv_offloading_size: options.KvOffloadingSize = None,
    disk_cache: options.DiskCache = None,
    cache_dir: Annotated[
        Path | None, option("Cache", "Where state is stored.", show_default="the user's cache")
    ] = None,
    policy: Annotated[str, option("Cache", "What to evict: default or lru.")] = Settings.policy,
    record_trace: Annotated[
        Path | None,
        option("Cache", "Add hashes and timing, never text, to a trace.", metavar="FILE"),
    ] = None,
    step_tokens: options.StepTokens = None,
    decode_interval: Annotated[int, options.DECODE_INTERVAL] = Settings.decode_interval,
    max_running: Annotated[int, options.MAX_RUNNING] = Settings.max_running,
    max_queue: options.MaxQueue = Settings.max_queue,
    queue_timeout: options.QueueTimeout = Settings.queue_timeout,
) -> None:
    """Serve a model through the OpenAI API."""
    settings = Settings(
        device=device,
        dtype=dtype,
        device_cache=None if device_cache is None else parse_size(device_cache),
        host_cache=parse_size(options.host_budget(host_cache, kv_offloading_size) or 0),
        disk_cache=None if disk_cache is None else parse_size(disk_cache),
        cache_dir=cache_dir,
        max_context=max_context,
        step_tokens=step_tokens,
        decode_interval=decode_interval,
        max_running=max_running,
        max_queue=max_queue,
        queue_timeout=queue_timeout,
        policy=policy,
        record_trace=record_trace,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%X")
    logging.getLogger("warmturn").setLevel(logging.INFO)
    # The port comes first: a busy one should not cost a model's loading time.
    with listen(host, port) as listener:
        from warmturn.api.service import Service
        from warmturn.server.run import Server

        name = served_model_name or model
        service = Service(model, settings)
        ready = f"{service.engine.summary}\nServing {name} at {url_of(listener)}/v1"
        Server(service, name).run_until_stopped(listener, lambda: typer.echo(ready, err=True))
