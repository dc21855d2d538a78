"""`warmturn serve`"""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from warmturn.server.address import listen, url_of
from warmturn.settings import Settings, parse_size


def _option(panel: str, text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **more)


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id or a folder.")],
    host: Annotated[str, _option("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("Server", "0 takes a free port.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[
        str | None, _option("Server", "The model's name in replies.", show_default="MODEL")
    ] = None,
    device: Annotated[str, _option("Model", "auto, or a torch device.")] = Settings.device,
    dtype: Annotated[
        str, _option("Model", "auto, bfloat16, float16, or float32 (the reference).")
    ] = Settings.dtype,
    max_context: Annotated[
        int | None, _option("Model", "The most tokens in a prompt and its reply.")
    ] = None,
    device_cache: Annotated[
        str | None, _option("Cache", "Device memory for state, such as 4GiB.", metavar="SIZE")
    ] = None,
    disk_cache: Annotated[
        str | None, _option("Cache", "Disk space for state. 0 turns it off.", metavar="SIZE")
    ] = None,
    cache_dir: Annotated[
        Path | None, _option("Cache", "Where state is stored.", show_default="the user's cache")
    ] = None,
    step_tokens: Annotated[
        int | None, _option("Scheduling", "The most tokens computed in one step.")
    ] = None,
    decode_interval: Annotated[
        int, _option("Scheduling", "Decode-only steps between two prefill steps.")
    ] = Settings.decode_interval,
    max_running: Annotated[
        int, _option("Scheduling", "The most replies computed at once.")
    ] = Settings.max_running,
    max_queue: Annotated[
        int, _option("Scheduling", "The most replies that may wait.")
    ] = Settings.max_queue,
) -> None:
    """Serve a model through the OpenAI API."""
    settings = Settings(
        device=device,
        dtype=dtype,
        device_cache=None if device_cache is None else parse_size(device_cache),
        disk_cache=None if disk_cache is None else parse_size(disk_cache),
        cache_dir=cache_dir,
        max_context=max_context,
        step_tokens=step_tokens,
        decode_interval=decode_interval,
        max_running=max_running,
        max_queue=max_queue,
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
