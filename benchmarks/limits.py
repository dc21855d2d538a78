"""Sends input past each limit to a real server, while another client streams a reply.

The server runs under caps on memory, open files and CPU time. Each kind of input is sent back to
back for a few seconds. This fails if the first refusal takes over a second, if the stream keeps
less than half of the rate that it has alone, or if the server logs an error. The server makes
repeats of a costly input wait, so the slowest of them is only shown.
"""

import argparse
import re
import resource
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from limits_inputs import ABANDONED, FLOODS, HEALTH, MIB, RAW, REQUESTS, TRICKLES
from soak import wait_for_url

LONGEST_REFUSAL = 1.0
LEAST_SHARE = 0.5
SERVER_FILES = 1024
PATIENCE = 60.0  # seconds for any one answer


class Answer(NamedTuple):
    status: int | None  # None if the client did not wait for one
    seconds: float
    right: bool
    must_be_quick: bool
    slowest: float = 0.0  # of its repeats


class Stream:
    """The other client, which asks for one short reply after another and counts the tokens."""

    def __init__(self, url):
        self.tokens = 0
        self.error = None
        self.stopping = False
        self._thread = threading.Thread(target=self._run, args=[url], daemon=True)
        self._thread.start()

    def _run(self, url):
        # With log probabilities, each token is an event. The bias keeps the reply from ending.
        body = {"prompt": "Once upon a time", "max_tokens": 200, "stream": True, "logprobs": 0}
        body |= {"temperature": 0, "logit_bias": {"300": 100}}
        try:
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
                while not self.stopping:
                    with http.stream("POST", RAW, json=body) as response:
                        for line in response.raise_for_status().iter_lines():
                            if line.startswith('data: {"error"'):
                                raise httpx.HTTPError(line)
                            self.tokens += line.startswith("data: {")
        except httpx.HTTPError as error:
            self.error = error

    def rate_during(self, work):
        """Return tokens a second, and the result of `work`."""
        tokens, began = self.tokens, time.monotonic()
        result = work()
        return (self.tokens - tokens) / (time.monotonic() - began), result

    def stop(self):
        self.stopping = True
        self._thread.join()


def read_status(connection):
    line = connection.recv(12)
    return int(line[9:]) if len(line) == 12 else 0


def ask(address, request):
    """The status, and the seconds from the first byte sent."""
    began = time.monotonic()
    with socket.create_connection(address, PATIENCE) as connection:
        with suppress(ConnectionError):  # a refusal may come before the end
            connection.sendall(request)
        return read_status(connection), time.monotonic() - began


def repeat(address, request, wanted, seconds):
    deadline = time.monotonic() + seconds
    status, first = ask(address, request)
    slowest = first
    while status in wanted and time.monotonic() < deadline:
        status, took = ask(address, request)
        slowest = max(slowest, took)
    return Answer(status, first, status in wanted, must_be_quick=status != 200, slowest=slowest)


def abandon(address, request, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with socket.create_connection(address, PATIENCE) as connection:
            connection.sendall(request)
            time.sleep(0.1)
    return Answer(None, 0, right=True, must_be_quick=False)


def flood(address, count, sent, seconds):
    """The answer is the slowest of the health checks that are made meanwhile."""
    checks, deadline = [], time.monotonic() + seconds
    with ExitStack() as held:
        for number in range(count):
            held.enter_context(socket.create_connection(address, PATIENCE)).sendall(sent)
            if number % (count // 10) == 0:
                checks.append(ask(address, HEALTH))
        checks.append(ask(address, HEALTH))
        while time.monotonic() < deadline:
            time.sleep(0.1)
            checks.append(ask(address, HEALTH))
    status, took = max(checks, key=lambda check: (check[0] != 200, check[1]))
    return Answer(status, took, status == 200, must_be_quick=True)


def trickle(address, stated, start):
    """The answer's time is counted from the stated deadline."""
    began = time.monotonic()
    with socket.create_connection(address, PATIENCE) as connection:
        connection.sendall(start)
        while not select.select([connection], [], [], 0.3)[0]:
            if time.monotonic() > began + PATIENCE:
                raise TimeoutError
            connection.sendall(b"x")
        status = read_status(connection)
    return Answer(status, time.monotonic() - began - stated, status == 408, must_be_quick=True)


def cases(address, seconds):
    """Each name, with what builds its input and returns the function that sends it."""
    for name, (wanted, make) in REQUESTS.items():
        yield name, lambda m=make, w=wanted: partial(repeat, address, m(), w, seconds)
    for name in ABANDONED:
        make = REQUESTS[name][1]
        yield f"{name}, hanging up", lambda m=make: partial(abandon, address, m(), seconds)
    for name, (count, make) in FLOODS.items():
        yield f"{name}: /health", lambda m=make, c=count: partial(flood, address, c, m(), seconds)
    for name, (stated, start) in TRICKLES.items():
        yield f"{name}, after {stated} s", lambda d=stated, s=start: partial(trickle, address, d, s)


def measure(url, server, args):
    """Print a line for each case, and return the failures."""
    parts = httpx.URL(url)
    stream, failures = Stream(url), []
    while stream.tokens < 20 and not stream.error:
        time.sleep(0.1)
    print(f"{'input':44}status  seconds  slowest  alone tok/s  share  memory MiB")
    for name, build in cases((parts.host, parts.port), args.seconds):
        if not re.search(args.only, name):
            continue
        send = build()
        time.sleep(2)  # for the server to forget the last case
        alone, _ = stream.rate_during(lambda: time.sleep(args.seconds / 2))
        try:
            rate, answer = stream.rate_during(send)
        except OSError as error:
            return [*failures, f"{name}: no answer: {error!r}"]
        if stream.error or not alone:
            return [*failures, f"{name}: the other stream stopped: {stream.error!r}"]
        share, memory = rate / alone, server.memory_info().rss / MIB
        print(
            f"{name:44}{answer.status or '-':>6}{answer.seconds:9.2f}"
            f"{max(answer.slowest, answer.seconds):9.2f}{alone:13.1f}{share:7.2f}{memory:12.0f}",
            flush=True,
        )
        if not answer.right:
            failures.append(f"{name}: status {answer.status}")
        if answer.must_be_quick and answer.seconds > LONGEST_REFUSAL:
            failures.append(f"{name}: the answer took {answer.seconds:.2f} s")
        if share < LEAST_SHARE:
            failures.append(f"{name}: the other stream kept {share:.2f} of its rate")
    stream.stop()
    return failures


def cap(args):
    resource.setrlimit(resource.RLIMIT_NOFILE, (SERVER_FILES, SERVER_FILES))
    resource.setrlimit(resource.RLIMIT_DATA, (args.memory * MIB, args.memory * MIB))
    resource.setrlimit(resource.RLIMIT_CPU, (args.cpu_seconds, args.cpu_seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=4, help="for each kind of input")
    parser.add_argument("--only", default="", help="a regular expression for the inputs' names")
    parser.add_argument("--memory", type=int, default=3072, help="the server's cap, in MiB")
    parser.add_argument("--cpu-seconds", type=int, default=3600, help="the server's cap")
    args = parser.parse_args()
    # The floods need more open files than the server has.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * SERVER_FILES, hard))

    command = [sys.executable, "-m", "warmturn", "serve", args.model, "--port=0"]
    command += ["--device-cache=256MiB", "--disk-cache=0"]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with (
            log.open("w") as sink,
            subprocess.Popen(command, stderr=sink, preexec_fn=partial(cap, args)) as server,
        ):
            try:
                failures = measure(wait_for_url(server, log), psutil.Process(server.pid), args)
                server.terminate()
                if status := server.wait(90):
                    failures.append(f"the server's exit status was {status}")
            finally:
                server.kill()
        lines = log.read_text().splitlines()
    failures += [line for line in lines if " ERROR " in line or "Traceback" in line][:10]
    print("\n".join(failures) or "Passed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
