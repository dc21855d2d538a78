"""Runs a whole fleet on this machine: a store, Dynamo's front end, and workers."""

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
_HOSTS = ("EVENT_PLANE", "TCP_RPC", "TCP_RESPONSE_STREAM", "SYSTEM")
_STOP_SECONDS = 15.0
SAVE_SECONDS = 60.0  # that a worker has, after its drain, to save its cache and leave


@dataclass(frozen=True)
class Plan:
    model: str
    port: int
    roles: Sequence[str]
    store_size: int
    remote_cache: str | None  # a store that is already running
    drain_seconds: float
    worker_flags: Sequence[str]


def environment(folder: Path) -> dict[str, str]:
    """Keeps Dynamo's discovery in `folder`, and its addresses on loopback."""
    return {
        **{f"DYN_{name}_HOST": _LOOPBACK for name in _HOSTS},
        "DYN_FILE_KV": str(folder / "discovery"),
        "DYN_DISCOVERY_BACKEND": "file",
        "AWS_EC2_METADATA_DISABLED": "true",
        "DO_NOT_TRACK": "1",
    }


def front_end(port: int) -> list[str]:
    address = ["--http-host", _LOOPBACK, "--http-port", str(port)]
    flags = [*ROUTER_FLAGS, "--migration-limit", "3"]
    return [sys.executable, "-m", "dynamo.frontend", *address, *flags]


def free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def run(plan: Plan, ready: Callable[[], object]) -> None:
    """Until a signal comes, or the front end or the last worker ends."""
    stop = Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    workers: list[subprocess.Popen[bytes]] = []
    others: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="warmturn-fleet-") as name:
        threads = max(1, (psutil.cpu_count(logical=False) or 1) // len(plan.roles))
        env = {"DYN_LOG": "warn", "OMP_NUM_THREADS": str(threads), **os.environ}
        env |= environment(Path(name))

        def start(command: list[str]) -> subprocess.Popen[bytes]:
            # In sessions of their own, so that Ctrl-C reaches them in order, and only once.
            return subprocess.Popen(command, env=env, start_new_session=True)

        try:
            url = plan.remote_cache
            if not url:
                command, url = _store(Path(name), plan.store_size)
                others.append(start(command))
            env["WARMTURN_REMOTE_CACHE"] = url
            others.append(start(front_end(plan.port)))
            worker = [sys.executable, "-m", "warmturn", "worker", plan.model, *plan.worker_flags]
            worker += ["--drain-seconds", str(plan.drain_seconds)]
            workers += (start([*worker, "--role", role]) for role in plan.roles)
            while not (stop.wait(0.2) or _has_joined(plan)):
                if any(each.poll() is not None for each in workers + others):
                    raise WarmturnError("part of the fleet did not start: its message is above")
            if not stop.is_set():
                ready()
            while not stop.wait(0.5):
                if others[-1].poll() is not None or all(w.poll() is not None for w in workers):
                    raise WarmturnError("the front end or the last worker has ended")
        finally:
            _stop(workers, plan.drain_seconds + SAVE_SECONDS + _STOP_SECONDS)
            _stop(others, _STOP_SECONDS)


def _store(folder: Path, size: int) -> tuple[list[str], str]:
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not program:
        raise ConfigError("install valkey-server or redis-server, or give --remote-cache")
    port, password, config = free_port(), secrets.token_hex(16), folder / "store.conf"
    config.write_text(
        f'bind {_LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\nloglevel warning\n'
        f"maxmemory {size}\nmaxmemory-policy allkeys-lru\n"
    )
    return [program, str(config)], f"redis://:{password}@{_LOOPBACK}:{port}"


def _has_joined(plan: Plan) -> bool:
    with (
        suppress(httpx.HTTPError, ValueError),
        httpx.Client(base_url=f"http://{_LOOPBACK}:{plan.port}", trust_env=False) as http,
    ):
        instances = http.get("/health").json().get("instances", [])
        joined = sum(instance.get("endpoint") == "generate" for instance in instances)
        return joined >= len(plan.roles) and bool(http.get("/v1/models").json().get("data"))
    return False


def _stop(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
