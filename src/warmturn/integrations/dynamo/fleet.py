"""Runs a whole fleet on this machine: a remote store, Dynamo's front end, and the workers."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import httpx
import psutil

from warmturn.core.routing import ROUTER_FLAGS
from warmturn.errors import ConfigError, WarmturnError

_LOOPBACK = "127.0.0.1"
# Each of these services of Dynamo takes its address from the variable DYN_<name>_HOST.
_SERVICES = ("EVENT_PLANE", "TCP_RPC", "TCP_RESPONSE_STREAM", "SYSTEM")
_STARTUP_POLL_SECONDS = 0.2
_RUNNING_POLL_SECONDS = 0.5
_STOP_SECONDS = 15.0  # how long a process has to exit before it is killed
SAVE_SECONDS = 60.0  # how long a worker has, after it has drained, to save its cache and exit

_Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Plan:
    """The fleet that the user asked for."""

    model: str
    port: int  # the front end's
    roles: Sequence[str]  # one for each worker
    store_size: int  # bytes, for the store that is started if there is no `remote_cache`
    remote_cache: str | None  # the URL of a store that is already running
    drain_seconds: float
    worker_flags: Sequence[str]


def environment(folder: Path) -> dict[str, str]:
    """Return variables that keep Dynamo's discovery in `folder`, and its addresses on loopback."""
    return {
        **{f"DYN_{service}_HOST": _LOOPBACK for service in _SERVICES},
        "DYN_FILE_KV": str(folder / "discovery"),
        "DYN_DISCOVERY_BACKEND": "file",
        "AWS_EC2_METADATA_DISABLED": "true",
        "DO_NOT_TRACK": "1",
    }


def front_end(port: int) -> list[str]:
    """Return the command that runs Dynamo's front end on a loopback port."""
    address = ["--http-host", _LOOPBACK, "--http-port", str(port)]
    flags = [*ROUTER_FLAGS, "--migration-limit", "3"]
    return [sys.executable, "-m", "dynamo.frontend", *address, *flags]


def free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def run(plan: Plan, ready: Callable[[], object]) -> None:
    """Run the fleet until a signal arrives, or until the front end or the last worker exits.

    `ready` is called once every worker has joined.
    """
    stop = Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: stop.set())
    workers: list[_Process] = []
    services: list[_Process] = []  # the store, if it is started here, and the front end
    with tempfile.TemporaryDirectory(prefix="warmturn-fleet-") as scratch:
        cores = psutil.cpu_count(logical=False) or 1
        threads = max(1, cores // len(plan.roles))
        env = {"DYN_LOG": "warn", "OMP_NUM_THREADS": str(threads), **os.environ}
        env |= environment(Path(scratch))

        def start(command: list[str]) -> _Process:
            # Each process gets its own session, so Ctrl-C does not reach it directly. It is then
            # signalled only once, by `_stop`, and the workers stop before the store does.
            return subprocess.Popen(command, env=env, start_new_session=True)

        try:
            url = plan.remote_cache
            if not url:
                command, url = _configure_store(Path(scratch), plan.store_size)
                services.append(start(command))
            env["WARMTURN_REMOTE_CACHE"] = url
            front_end_process = start(front_end(plan.port))
            services.append(front_end_process)
            for role in plan.roles:
                workers.append(start(_worker_command(plan, role)))

            while not (stop.wait(_STARTUP_POLL_SECONDS) or _all_workers_joined(plan)):
                if any(map(_has_exited, workers + services)):
                    raise WarmturnError("part of the fleet did not start: its message is above")
            if not stop.is_set():
                ready()
            while not stop.wait(_RUNNING_POLL_SECONDS):
                if _has_exited(front_end_process) or all(map(_has_exited, workers)):
                    raise WarmturnError("the front end or the last worker has ended")
        finally:
            _stop(workers, plan.drain_seconds + SAVE_SECONDS + _STOP_SECONDS)
            _stop(services, _STOP_SECONDS)


def _worker_command(plan: Plan, role: str) -> list[str]:
    command = [sys.executable, "-m", "warmturn", "worker", plan.model, *plan.worker_flags]
    return [*command, "--drain-seconds", str(plan.drain_seconds), "--role", role]


def _configure_store(folder: Path, size: int) -> tuple[list[str], str]:
    """Write a config for Valkey or Redis, and return the command that runs it and its URL."""
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not program:
        raise ConfigError("install valkey-server or redis-server, or give --remote-cache")
    port = free_port()
    password = secrets.token_hex(16)
    config = folder / "store.conf"
    config.write_text(
        f"bind {_LOOPBACK}\n"
        f"port {port}\n"
        f"requirepass {password}\n"
        'save ""\n'
        "loglevel warning\n"
        f"maxmemory {size}\n"
        "maxmemory-policy allkeys-lru\n"
    )
    return [program, str(config)], f"redis://:{password}@{_LOOPBACK}:{port}"


def _all_workers_joined(plan: Plan) -> bool:
    """Return whether the front end answers, knows of every worker, and lists the model."""
    with (
        suppress(httpx.HTTPError, ValueError),
        httpx.Client(base_url=f"http://{_LOOPBACK}:{plan.port}", trust_env=False) as http,
    ):
        instances = http.get("/health").json().get("instances", [])
        endpoints = [instance.get("endpoint") for instance in instances]
        if endpoints.count("generate") >= len(plan.roles):
            return bool(http.get("/v1/models").json().get("data"))
    return False


def _has_exited(process: _Process) -> bool:
    return process.poll() is not None


def _stop(processes: list[_Process], seconds: float) -> None:
    """Ask processes to exit, and kill those that are still running after `seconds`."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
