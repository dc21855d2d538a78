"""`warmturn worker`, which joins a Dynamo fleet, and `warmturn fleet`, which runs a local one."""

import logging
import os
from importlib.util import find_spec
from typing import Annotated, Literal

import typer

from warmturn.cli import options
from warmturn.cli.command import PREFIX, Config
from warmturn.cli.engine_flags import flags_for, with_settings
from warmturn.cli.logs import logging_in_background
from warmturn.cli.options import option
from warmturn.errors import ConfigError
from warmturn.server.address import listen
from warmturn.settings import Settings

_Namespace = Annotated[str, option("Fleet", "Dynamo's namespace.", envvar="DYN_NAMESPACE")]
_Parser = Annotated[str | None, option("Fleet", "Dynamo's name for one.")]
_WORKER_LOG_FORMAT = "%(asctime)s %(levelname)s %(process)d %(message)s"


@with_settings
def worker(
    model: options.Model,
    settings: Settings,
    config: Config = None,
    served_model_name: options.ServedName = None,
    role: Annotated[
        Literal["both", "prefill", "decode"], option("Fleet", "Which part of a request it serves.")
    ] = "both",
    namespace: _Namespace = "dynamo",
    discovery_backend: Annotated[
        Literal["etcd", "kubernetes", "file"],
        option("Fleet", "How the front end finds it.", envvar="DYN_DISCOVERY_BACKEND"),
    ] = "etcd",
    tool_call_parser: _Parser = None,
    reasoning_parser: _Parser = None,
    drain_seconds: options.DrainSeconds = 20,
) -> None:
    """Join a Dynamo fleet as a worker."""
    options.check_drain(drain_seconds)
    if role != "both" and not settings.remote_cache:
        raise ConfigError(f"--role {role} hands state over through a store: give --remote-cache")
    _check(model, settings)
    from warmturn.integrations.dynamo.worker import Membership, run
    from warmturn.runner.loading import find

    name = served_model_name or model
    membership = Membership(
        name, role, namespace, discovery_backend, drain_seconds, tool_call_parser, reasoning_parser
    )
    logging.getLogger("warmturn").propagate = False  # Dynamo takes over the root logger
    with logging_in_background("warmturn", _WORKER_LOG_FORMAT):
        run(find(model, settings).absolute(), settings, membership)


@with_settings
def fleet(
    model: options.Model,
    settings: Settings,
    config: Config = None,
    port: Annotated[int, option("Fleet", "The front end's, on loopback.", min=1, max=65535)] = 8000,
    workers: Annotated[int, option("Fleet", "Workers that reply.", min=1, max=64)] = 2,
    prefill_workers: Annotated[
        int, option("Fleet", "Further workers that prefill for them.", min=0, max=64)
    ] = 0,
    store_size: Annotated[str, option("Fleet", "Valkey's memory.", metavar="SIZE")] = "4GiB",
    served_model_name: options.ServedName = None,
    namespace: _Namespace = "dynamo",
    discovery_backend: Annotated[
        Literal["file"], option("Fleet", "A local fleet has no other.", hidden=True)
    ] = "file",
    tool_call_parser: _Parser = None,
    reasoning_parser: _Parser = None,
    drain_seconds: options.DrainSeconds = 20,
) -> None:
    """Run Valkey, Dynamo's front end and workers on this machine. Budgets are each worker's."""
    options.check_drain(drain_seconds)
    store_bytes = options.size_of("store_size", store_size)
    if not store_bytes:
        raise ConfigError("--store-size must be above 0")
    replying_role = "decode" if prefill_workers else "both"
    roles = [replying_role] * workers + ["prefill"] * prefill_workers
    if settings.kv_events and len(roles) > 1:
        raise ConfigError("--kv-events is one address, which workers cannot share: leave it out")
    listen("127.0.0.1", port).close()  # fail now if the port is busy
    _check(model, settings)
    from warmturn.integrations.dynamo.fleet import Plan, run

    membership = {
        "served-model-name": served_model_name,
        "namespace": namespace,
        "discovery-backend": discovery_backend,
        "tool-call-parser": tool_call_parser,
        "reasoning-parser": reasoning_parser,
    }
    flags = flags_for(settings)
    flags += [f"--{name}={value}" for name, value in membership.items() if value]
    # The workers get everything as flags, and must not read the variables and the file again.
    for name in [name for name in os.environ if name.startswith(PREFIX)]:
        del os.environ[name]
    ready = (
        "Dynamo's front end has no API keys and does not check Host, so a web page that points "
        "its own name at this machine can use it\n"
        f"Serving at http://127.0.0.1:{port}/v1"
    )
    plan = Plan(model, port, roles, store_bytes, settings.remote_cache, drain_seconds, flags)
    run(plan, lambda: typer.echo(ready, err=True))


def _check(model: str, settings: Settings) -> None:
    """Raise if a worker could not start, as far as that shows without loading the model."""
    from warmturn.api.preflight import check_model, prepare_machine

    prepare_machine(settings)
    check_model(model, settings)
    if not (find_spec("dynamo") and find_spec("dynamo.frontend")):
        raise ConfigError("this needs the dynamo extra and ai-dynamo: install as in docs/fleet.md")
