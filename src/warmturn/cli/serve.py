"""`warmturn serve`, which runs the HTTP server."""

import gc
import logging
import signal
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from warmturn.cli import options
from warmturn.cli.command import Config
from warmturn.cli.engine_flags import with_settings
from warmturn.cli.logs import logging_in_background
from warmturn.cli.options import option
from warmturn.errors import WarmturnError
from warmturn.server.access import Access, read_keys
from warmturn.server.address import is_loopback, listen, url_of
from warmturn.server.sites import AllowedSites
from warmturn.settings import Settings, format_size, naming, parse_size

log = logging.getLogger(__name__)

_EXIT_SECONDS = 20


def _size(name: str, text: str) -> int:
    with naming(name):
        return parse_size(text)


@with_settings
def serve(
    model: options.Model,
    settings: Settings,
    config: Config = None,
    host: Annotated[str, option("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("Server", "0 takes a free port.", min=0, max=65535)] = 8000,
    served_model_name: options.ServedName = None,
    drain_seconds: options.DrainSeconds = 20,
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
    allow_origin: Annotated[
        list[str] | None,
        option(
            "Access",
            "A site whose pages may use the server, or * for all. Repeat it for more.",
            metavar="ORIGIN",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        option(
            "Access",
            "A name besides localhost that a keyless loopback server answers to, or * for all.",
            metavar="NAME",
        ),
    ] = None,
    chat_template: Annotated[
        Path | None,
        option("Prompts", "A Jinja template to use in place of the model's.", metavar="FILE"),
    ] = None,
    stable_prompts: Annotated[
        bool, option("Prompts", "Sort the tools, and keep today's date out of prompts.")
    ] = Settings.stable_prompts,
    drop_attribution: Annotated[
        bool, option("Prompts", "Leave out Claude Code's attribution line, which varies.")
    ] = Settings.drop_attribution,
    system_in_place: Annotated[
        bool, option("Prompts", "Keep a system message in mid-conversation where it is.")
    ] = Settings.system_in_place,
    markers_as_text: Annotated[
        bool, option("Prompts", "Tokenise the template's markers in a client's text as plain text.")
    ] = Settings.markers_as_text,
    idle_prefill: Annotated[
        bool, option("Prompts", "While idle, prefill history that the template will rewrite.")
    ] = Settings.idle_prefill,
    max_images: Annotated[
        int, option("Images", "The most images in one request.")
    ] = Settings.max_images,
    max_image_bytes: Annotated[
        str, option("Images", "The largest file of one image.", metavar="SIZE")
    ] = format_size(Settings.max_image_bytes),
    max_total_image_bytes: Annotated[
        str, option("Images", "The most bytes in all of one request's images.", metavar="SIZE")
    ] = format_size(Settings.max_total_image_bytes),
    max_image_pixels: Annotated[
        int, option("Images", "The most pixels in one image.")
    ] = Settings.max_image_pixels,
    allowed_media_domains: Annotated[
        list[str] | None,
        option(
            "Images",
            "A host from which image URLs are fetched. Repeat it for more.",
            metavar="HOST[:PORT]",
        ),
    ] = None,
) -> None:
    """Serve a model through the OpenAI and Anthropic APIs."""
    settings = replace(
        settings,
        chat_template=chat_template,
        stable_prompts=stable_prompts,
        drop_attribution=drop_attribution,
        system_in_place=system_in_place,
        markers_as_text=markers_as_text,
        idle_prefill=idle_prefill,
        max_images=max_images,
        max_image_bytes=_size("max_image_bytes", max_image_bytes),
        max_total_image_bytes=_size("max_total_image_bytes", max_total_image_bytes),
        max_image_pixels=max_image_pixels,
        allowed_media_domains=tuple(allowed_media_domains or ()),
    )
    options.check_drain(drain_seconds)
    access = Access(read_keys(api_key or (), api_keys_file), metrics_key)
    sites = AllowedSites(allow_origin or (), allow_host or (), listens_at=host)
    # Bind the port first, so that a busy one is reported before the wait for the model to load.
    with listen(host, port) as listener, logging_in_background():
        url = url_of(listener)
        if not (access.keyed or is_loopback(listener)):
            log.warning(
                "listening at %s without an API key: whoever reaches it can use the model, and "
                "shares one cache and one page. Set --api-key",
                url,
            )
        # Importing torch and transformers makes a great many objects, and next to no garbage.
        gc.disable()
        from warmturn.api.preflight import check_model, prepare_machine
        from warmturn.api.service import Service
        from warmturn.server.connections import raise_file_limit
        from warmturn.server.run import Server

        gc.freeze()
        gc.enable()

        prepare_machine(settings)
        check_model(model, settings)
        raise_file_limit()
        name = served_model_name or model
        service = Service(model, settings)
        # Otherwise each full collection would walk the libraries' objects, and stall every stream.
        gc.freeze()
        ready = f"{service.engine.summary}\nThe page is at {url}/\nServing {name} at {url}/v1"
        server = Server(service, name, access, drain_seconds, sites)
        server.run_until_stopped(listener, lambda: typer.echo(ready, err=True))
    if service.failure:
        if settings.world_size > 1:
            # At exit, NCCL may wait for ever for a rank that has gone. This ends the process then.
            signal.alarm(_EXIT_SECONDS)
        raise WarmturnError(
            f"the engine has failed, so the server has stopped: {service.failure}. "
            "See the log above, and start it again"
        )
