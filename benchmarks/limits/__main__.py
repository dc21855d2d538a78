"""Send input past each limit to a real server, while another client streams a reply.

    python -m benchmarks.limits HuggingFaceTB/SmolLM2-135M-Instruct

The server runs under caps on memory, open files and CPU time. Each kind of input is sent back to
back for a few seconds. This fails if the first refusal takes over a second, if the stream keeps
less than half of the rate that it has alone, or if the server logs an error. The server makes
repeats of a costly input wait, so the slowest of them is only shown.
"""

import re
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import httpx

from benchmarks.common.cli import argument_parser
from benchmarks.common.servers import HOST, Server, ServerError, serving, warmturn_command
from benchmarks.limits import senders
from benchmarks.limits.inputs import ABANDONED, FLOODS, MIB, RAW, REQUESTS, TRICKLES
from benchmarks.limits.senders import PATIENCE, Address, Answer

LONGEST_REFUSAL = 1.0  # seconds
LEAST_SHARE = 0.5
SERVER_FILES = 1024

Result = TypeVar("Result")


class Stream:
    """The other client. It owns a thread that asks for one reply after another, and its count."""

    def __init__(self, url: httpx.URL) -> None:
        self.tokens = 0
        self.error: httpx.HTTPError | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._run, args=[url], daemon=True)
        self._thread.start()

    def rate_during(self, work: Callable[[], Result]) -> tuple[float, Result]:
        """Return the stream's tokens a second while `work` runs, and the result of `work`."""
        tokens_before = self.tokens
        began = time.monotonic()
        result = work()
        return (self.tokens - tokens_before) / (time.monotonic() - began), result

    def stop(self) -> None:
        self._stopping = True
        self._thread.join()

    def _run(self, url: httpx.URL) -> None:
        try:
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
                while not self._stopping:
                    self._read_reply(http)
        except httpx.HTTPError as error:
            self.error = error

    def _read_reply(self, http: httpx.Client) -> None:
        body = {
            "prompt": "Once upon a time",
            "max_tokens": 200,
            "stream": True,
            "logprobs": 0,  # makes each token an event of its own
            "temperature": 0,
            "logit_bias": {"300": 100},  # keeps the reply from ending early
        }
        with http.stream("POST", RAW, json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith('data: {"error"'):
                    raise httpx.HTTPError(line)
                if line.startswith("data: {"):
                    self.tokens += 1


def cases(
    address: Address, seconds: float, only: str
) -> Iterator[tuple[str, Callable[[], Answer]]]:
    """Yield the name of each case that matches `only`, and a function that sends its input.

    An input is built just before it is yielded: some are large, and building must not be timed.
    """
    for name, (wanted, make) in REQUESTS.items():
        if re.search(only, name):
            yield name, partial(senders.repeat, address, make(), wanted, seconds)
    for request in ABANDONED:
        _, make = REQUESTS[request]
        if re.search(only, name := f"{request}, hanging up"):
            yield name, partial(senders.abandon, address, make(), seconds)
    for flood, (count, make) in FLOODS.items():
        if re.search(only, name := f"{flood}: /health"):
            yield name, partial(senders.flood, address, count, make(), seconds)
    for trickle, (stated_seconds, start) in TRICKLES.items():
        if re.search(only, name := f"{trickle}, after {stated_seconds} s"):
            yield name, partial(senders.trickle, address, stated_seconds, start)


def measure(server: Server, seconds: float, only: str) -> list[str]:
    """Print a line for each case, and return the failures."""
    stream = Stream(server.http.base_url)
    while stream.tokens < 20 and not stream.error:
        time.sleep(0.1)
    failures: list[str] = []
    print(f"{'input':44}status  seconds  slowest  alone tok/s  share  memory MiB")
    for name, send in cases((HOST, server.port), seconds, only):
        time.sleep(2)  # for the server to forget the last case
        rate_alone, _ = stream.rate_during(lambda: time.sleep(seconds / 2))
        try:
            rate, answer = stream.rate_during(send)
        except OSError as error:
            return [*failures, f"{name}: no answer: {error!r}"]
        if stream.error or not rate_alone:
            return [*failures, f"{name}: the other stream stopped: {stream.error!r}"]
        share = rate / rate_alone
        slowest = max(answer.slowest_repeat, answer.seconds)
        memory = server.process.memory_info().rss / MIB
        print(
            f"{name:44}{answer.status or '-':>6}{answer.seconds:9.2f}"
            f"{slowest:9.2f}{rate_alone:13.1f}{share:7.2f}{memory:12.0f}",
            flush=True,
        )
        if not answer.is_right:
            failures.append(f"{name}: status {answer.status}")
        if answer.must_be_quick and answer.seconds > LONGEST_REFUSAL:
            failures.append(f"{name}: the answer took {answer.seconds:.2f} s")
        if share < LEAST_SHARE:
            failures.append(f"{name}: the other stream kept {share:.2f} of its rate")
    stream.stop()
    return failures


def apply_caps(memory_bytes: int, cpu_seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (SERVER_FILES, SERVER_FILES))
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=4, help="for each kind of input")
    parser.add_argument("--only", default="", help="a regular expression for the inputs' names")
    parser.add_argument("--memory", type=int, default=3072, help="the server's cap, in MiB")
    parser.add_argument("--cpu-seconds", type=int, default=3600, help="the server's cap")
    args = parser.parse_args()
    # The floods need more open files than the server has.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * SERVER_FILES, hard_limit))

    command = warmturn_command("--device-cache=256MiB", "--disk-cache=0")
    caps = partial(apply_caps, args.memory * MIB, args.cpu_seconds)
    try:
        with serving(command, args.model, caps) as server:
            failures = measure(server, args.seconds, args.only)
            if status := server.stop():
                failures.append(f"the server's exit status was {status}")
            log = server.log().splitlines()
    except ServerError as error:
        raise SystemExit(str(error)) from None
    failures += [line for line in log if " ERROR " in line or "Traceback" in line][:10]
    print("\n".join(failures) or "Passed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
