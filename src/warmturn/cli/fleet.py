"""`warmturn worker`, which joins a Dynamo fleet, and `warmturn fleet`, which runs a local one."""

import logging
from importlib.util import find_spec
from typing import Annotated, Literal

import typer

from warmturn.cli import options
from warmturn.cli.engine_flags import with_settings
from warmturn.cli.options import option
from warmturn.errors import ConfigError
from warmturn.server.address import listen
from warmturn.settings import Settings, parse_size


@with_settings
def worker(
    model: options.Model,
    settings: Settings,
    served_model_name: options.ServedName = None,
    role: Annotated[
        Literal["both", "prefill", "decode"], option("Fleet", "Which part of a request it serves.")
    ] = "both",
    namespace: Annotated[
        str, option("Fleet", "Dynamo's namespace.", envvar="DYN_NAMESPACE")
    ] = "dynamo",
    discovery_backend: Annotated[
        Literal["etcd", "kubernetes", "file"],
        option("Fleet", "How the front end finds it.", envvar="DYN_DISCOVERY_BACKEND"),
    ] = "etcd",
    tool_call_parser: Annotated[str | None, option("Fleet", "Dynamo's name for one.")] = None,
    reasoning_parser: Annotated[str | None, option("Fleet", "Dynamo's name for one.")] = None,
    drain_seconds: options.DrainSeconds = 20,
) -> None:
    """Join a Dynamo fleet as a worker."""
    options.check_drain(drain_seconds)
    _need_dynamo()
    from warmturn.integrations.dynamo.worker import Membership, run
    from warmturn.runner.loading import find

    _log_to_stderr()
    name = served_model_name or model
    membership = Membership(
        name, role, namespace, discovery_backend, drain_seconds, tool_call_parser, reasoning_parser
    )
    run(find(model, settings).absolute(), settings, membership)


def fleet(
    context: typer.Context,
    model: options.Model,
    port: Annotated[int, option("Fleet", "The front end's, on loopback.", min=1, max=65535)] = 8000,
    workers: Annotated[int, option("Fleet", "Workers that reply.", min=1, max=64)] = 2,
    prefill_workers: Annotated[
        int, option("Fleet", "Further workers that prefill for them.", min=0, max=64)
    ] = 0,
    store_size: Annotated[str, option("Fleet", "Valkey's memory.", metavar="SIZE")] = "4GiB",
    remote_cache: options.RemoteCache = None,
    drain_seconds: options.DrainSeconds = 20,
) -> None:
    """Run Valkey, Dynamo's front end and workers on this machine. Other flags go to the workers."""
    options.check_drain(drain_seconds)
    _need_dynamo()
    from warmturn.integrations.dynamo.fleet import Plan, run

    listen("127.0.0.1", port).close()  # fail now if the port is busy
    store_bytes = parse_size(store_size)
    if not store_bytes:
        raise ConfigError("--store-size must be above 0")
    replying_role = "decode" if prefill_workers else "both"
    roles = [replying_role] * workers + ["prefill"] * prefill_workers
    ready = (
        "Dynamo's front end has no API keys and does not check Host, so a web page that points "
        "its own name at this machine can use it\n"
        f"Serving at http://127.0.0.1:{port}/v1"
    )
    plan = Plan(model, port, roles, store_bytes, remote_cache, drain_seconds, context.args)
    run(plan, lambda: typer.echo(ready, err=True))


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter("%(asctime)s %(levelname)s %(process)d %(message)s", "%X")
    )
    log = logging.getLogger("warmturn")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # Dynamo takes over the root logger


def _need_dynamo() -> None:
    if not (find_spec("dynamo") and find_spec("dynamo.frontend")):
        raise ConfigError("this needs the dynamo extra and ai-dynamo: see docs/fleet.md")
