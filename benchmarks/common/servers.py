"""Runs an OpenAI-compatible server on loopback, for as long as a benchmark needs it."""

import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil

HOST = "127.0.0.1"
SERVE_HELP = "the server's command line, with {model}, {port} and {dir}; the default is warmturn's"

_START_SECONDS = 600
_STOP_SECONDS = 90
_REQUEST_SECONDS = 900
_POLL_SECONDS = 0.1


class ServerError(RuntimeError):
    """The server did not start, or its answer cannot be used."""


def warmturn_command(*flags: str) -> str:
    """Return a command line for `serving` that runs warmturn with these flags."""
    serve = shlex.join([sys.executable, "-m", "warmturn", "serve", *flags])
    return f"{serve} {{model}} --cache-dir {{dir}} --host {HOST} --port {{port}}"


class Server:
    """Owns one server process, its log, and the highest memory use seen across its restarts."""

    def __init__(
        self,
        arguments: list[str],
        port: int,
        http: httpx.Client,
        log: Path,
        before_exec: Callable[[], None] | None,
    ) -> None:
        self.port = port
        self.http = http
        self._arguments = arguments
        self._log = log
        self._before_exec = before_exec
        self._peak_memory = 0
        self._process = self._spawn()

    @cached_property
    def model_name(self) -> str:
        return str(self.http.get("/v1/models").json()["data"][0]["id"])

    @property
    def process(self) -> psutil.Process:
        return psutil.Process(self._process.pid)

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.http.get("/health").is_success:
                    return
            time.sleep(_POLL_SECONDS)
        raise ServerError(f"{shlex.join(self._arguments)} did not start:\n{self.log()[-2000:]}")

    def peak_memory(self) -> int:
        """Return the most bytes that any one of the server's processes has held so far."""
        if self._process.poll() is None:
            with suppress(psutil.Error, OSError):  # a process may end while it is being read
                for process in (self.process, *self.process.children(recursive=True)):
                    self._peak_memory = max(self._peak_memory, _high_water_mark(process))
        return self._peak_memory

    def stop(self) -> int:
        """Give the server time to save its cache and exit. Return its exit status."""
        self.peak_memory()
        self._process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            self.peak_memory()
            time.sleep(_POLL_SECONDS)
        return self.kill()

    def kill(self) -> int:
        """End the server at once, if it still runs. Return its exit status."""
        self._process.kill()
        return self._process.wait()

    def restart(self) -> None:
        """Stop the server, and start it again on the same port and cache folder."""
        self.stop()
        self._process = self._spawn()
        self.wait_until_healthy()

    def _spawn(self) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            return subprocess.Popen(
                self._arguments, stdout=log, stderr=log, preexec_fn=self._before_exec
            )


@contextmanager
def serving(
    command: str, model: Path | str, before_exec: Callable[[], None] | None = None
) -> Iterator[Server]:
    """Run `command`, and yield the server once it is healthy.

    In `command`, {model} stands for the model, {port} for a free port, and {dir} for an empty
    cache folder. `before_exec` runs in the new process, before the server's program does.
    """
    port = free_port()
    url = f"http://{HOST}:{port}"
    with (
        tempfile.TemporaryDirectory() as scratch,
        httpx.Client(base_url=url, timeout=_REQUEST_SECONDS, trust_env=False) as http,
    ):
        cache = Path(scratch, "cache")
        cache.mkdir(mode=0o700)
        words = [word.format(model=model, port=port, dir=cache) for word in shlex.split(command)]
        server = Server(words, port, http, Path(scratch, "log"), before_exec)
        try:
            server.wait_until_healthy()
            yield server
        finally:
            server.kill()  # its cache folder is about to go, so there is nothing to save


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _high_water_mark(process: psutil.Process) -> int:
    """Return the process's peak memory on Linux. Other systems give only its current memory."""
    if psutil.LINUX:
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return int(process.memory_info().rss)
