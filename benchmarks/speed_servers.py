"""The two servers of the speed benchmark: their command lines, and running one."""

import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

START_SECONDS = 600


def warmturn(width: int, *flags: str) -> str:
    """A command line with {model}, {port} and {dir} to fill in. `width` is a weight's bits."""
    quantization = ["--quantization", "int8"] if width == 8 else []
    serve = [sys.executable, "-m", "warmturn", "serve", *quantization, *flags]
    return shlex.join(serve) + " {model} --cache-dir {dir} --host 127.0.0.1 --port {port}"


@dataclass(frozen=True)
class Llama:
    folder: Path
    threads: int
    flash_attention: str

    def command(self, width: int, *flags: str) -> str:
        serve = [str(self.folder / "llama-server"), "-t", str(self.threads), *flags]
        serve += ["-fa", self.flash_attention, "--offline", "--no-webui"]
        weights = "q8.gguf" if width == 8 else "model.gguf"
        return shlex.join(serve) + f" -m {{model}}/{weights} --host 127.0.0.1 --port {{port}}"

    def quantize(self, model: Path) -> None:
        if (target := model / "q8.gguf").exists():
            return
        with tempfile.TemporaryDirectory(dir=model) as folder:
            partial = Path(folder) / target.name
            command = [self.folder / "llama-quantize", model / "model.gguf", partial, "Q8_0"]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise SystemExit(f"llama-quantize failed:\n{done.stderr[-2000:]}")
            partial.rename(target)


@contextmanager
def serving(command: str, model: Path) -> Iterator[httpx.Client]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+", errors="replace") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False) as http,
    ):
        argv = [part.format(model=model, port=port, dir=folder) for part in shlex.split(command)]
        process = subprocess.Popen(argv, stdout=log, stderr=log)
        try:
            if not _became_healthy(process, http):
                log.seek(0)
                raise RuntimeError(f"{shlex.join(argv)} did not start:\n{log.read()[-2000:]}")
            yield http
        finally:
            process.kill()  # its cache folder is about to go, so there is nothing to save
            process.wait()


def _became_healthy(process: subprocess.Popen[bytes], http: httpx.Client) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if http.get("/health").is_success:
                return True
        time.sleep(0.1)
    return False
