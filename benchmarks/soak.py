"""Run many clients that fork histories and disconnect, against a real server with small budgets.

    python -m benchmarks.soak MODEL

This fails on an error, on an allocation that is still held at the end, or if memory still grows in
the second half.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.common.cli import argument_parser
from benchmarks.common.servers import ServerError, serving, warmturn_command

Message = dict[str, str]
# By the metric's name, then by the value of its first label. A metric with no label has None.
Metrics = dict[str, dict[str | None, float]]

MIB = 2**20
WORDS = ["file", "test", "value", "error", "line", "cache", "read", "write", "path", "state"]
TENANTS = ("a", "b", "c", "d")
LONGEST_HISTORY = 24  # messages, after which a client begins a new history
MEMORY_SAMPLES = 20
DRAIN_SECONDS = 30  # for the server to release the last allocations

# The shares of requests that do each of these.
FORKS = 0.25
LEAVES_AT_ANY_TIME = 0.15
LEAVES_AFTER_A_FEW_EVENTS = 0.15
ASKS_FOR_TWO_REPLIES = 0.05


class Clients:
    """Owns every client's latest history, and the counts of what became of their requests."""

    def __init__(self, http: httpx.AsyncClient, deadline: float) -> None:
        self.outcomes: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self._http = http
        self._deadline = deadline
        # By tenant, then by client. Any client may fork another history of its tenant's.
        self._histories: dict[str, dict[int, list[Message]]] = defaultdict(dict)

    async def run(self, number: int) -> None:
        """Be one client, until the deadline."""
        rng = random.Random(number)
        tenant = TENANTS[number % len(TENANTS)]
        history: list[Message] = []
        sessions = 0
        while time.monotonic() < self._deadline:
            if not history or len(history) >= LONGEST_HISTORY:
                history = [say(random.Random(tenant), "system", 200)]
                sessions += 1
            elif rng.random() < FORKS:
                another = rng.choice(list(self._histories[tenant].values()))
                source = rng.choice([history, another])
                # An odd length ends just before one of the user's messages.
                history = source[: rng.randrange(1, len(source) + 1, 2)]
                self.outcomes["forks"] += 1
            messages = [*history, say(rng, "user", rng.randint(5, 80))]
            reply = await self._ask(rng, messages, tenant, f"{number}-{sessions}")
            if reply is not None:
                history = [*messages, {"role": "assistant", "content": reply}]
            self._histories[tenant][number] = history
            await asyncio.sleep(rng.expovariate(2))

    async def _ask(
        self, rng: random.Random, messages: list[Message], tenant: str, session: str
    ) -> str | None:
        """Return the reply, or None if the client left early or got an error."""
        most_seconds = None
        most_events = None
        fate = rng.random()
        if fate < LEAVES_AT_ANY_TIME:
            most_seconds = rng.expovariate(1)
        elif fate < LEAVES_AT_ANY_TIME + LEAVES_AFTER_A_FEW_EVENTS:
            most_events = rng.randint(2, 6)
        body = {"messages": messages, "max_tokens": rng.randint(4, 24), "stream": True}
        if rng.random() < ASKS_FOR_TWO_REPLIES:
            body["n"] = 2
        headers = {"x-api-key": f"key-{tenant}", "x-session-id": session}
        try:
            async with (
                asyncio.timeout(most_seconds),
                self._http.stream(
                    "POST", "/v1/chat/completions", json=body, headers=headers
                ) as response,
            ):
                reply = await read_reply(response, most_events)
        except TimeoutError:
            reply = None
        except (httpx.HTTPError, ServerError) as error:
            self.errors[repr(error)[:200]] += 1
            return None
        self.outcomes["disconnects" if reply is None else "replies"] += 1
        return reply


def say(rng: random.Random, role: str, words: int) -> Message:
    return {"role": role, "content": " ".join(rng.choices(WORDS, k=words))}


async def read_reply(response: httpx.Response, most_events: int | None) -> str | None:
    """Return the text of the first choice, or None once `most_events` have come."""
    if response.is_error:
        raise ServerError(f"{response.status_code}: {await response.aread()!r}")
    text = ""
    events = 0
    # httpx's own reader of lines also splits at Unicode's line breaks, which a reply may contain.
    unfinished_line = b""
    async for data in response.aiter_bytes():
        *lines, unfinished_line = (unfinished_line + data).split(b"\n")
        for line in lines:
            if line == b"data: [DONE]":
                return text
            if not line.startswith(b"data: "):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise ServerError(event["error"])
            for choice in event["choices"]:
                if choice["index"] == 0:
                    text += choice["delta"].get("content") or ""
            events += 1
            if events == most_events:
                return None
    raise ServerError("the stream was cut short")


async def scrape(http: httpx.AsyncClient) -> Metrics:
    response = await http.get("/metrics", headers={"x-api-key": "metrics"})
    metrics: Metrics = defaultdict(lambda: defaultdict(float))
    for family in text_string_to_metric_families(response.raise_for_status().text):
        for sample in family.samples:
            first_label = next(iter(sample.labels.values()), None)
            metrics[sample.name.removeprefix("warmturn_")][first_label] += sample.value
    return metrics


def allocations(metrics: Metrics) -> int:
    return int(sum(metrics["leases"].values()))


@dataclass(frozen=True)
class Soak:
    clients: Clients
    memory_mib: list[float]  # the server's, at even intervals
    metrics: Metrics  # at the end


async def soak(url: httpx.URL, server: psutil.Process, seconds: float, client_count: int) -> Soak:
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=180, limits=limits, trust_env=False) as http:
        started = time.monotonic()
        memory = []
        clients = Clients(http, started + seconds)
        tasks = [asyncio.create_task(clients.run(number)) for number in range(client_count)]
        print("seconds  memory MiB  files  threads  replies  disconnects  errors  allocations")
        for sample in range(1, MEMORY_SAMPLES + 1):
            await asyncio.sleep(started + seconds * sample / MEMORY_SAMPLES - time.monotonic())
            memory.append(server.memory_info().rss / MIB)
            held = allocations(await scrape(http))
            outcomes = clients.outcomes
            print(
                f"{time.monotonic() - started:7.0f}{memory[-1]:12.1f}{server.num_fds():7}"
                f"{server.num_threads():9}{outcomes['replies']:9}{outcomes['disconnects']:13}"
                f"{clients.errors.total():8}{held:13}",
                flush=True,
            )
        for task in tasks:
            task.cancel()  # all the clients that are left disconnect at once
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result
        for _ in range(DRAIN_SECONDS):
            await asyncio.sleep(1)
            metrics = await scrape(http)
            if not allocations(metrics):
                break
    return Soak(clients, memory, metrics)


def report(result: Soak, exit_status: int, max_growth: float) -> list[str]:
    """Print the totals, and return the failures."""
    quarter = MEMORY_SAMPLES // 4
    third = statistics.median(result.memory_mib[-2 * quarter : -quarter])
    last = statistics.median(result.memory_mib[-quarter:])
    held = allocations(result.metrics)
    print(", ".join(f"{count:,} {name}" for name, count in result.clients.outcomes.items()))
    for name in ("restored_tokens_total", "computed_tokens_total", "tier_faults_total"):
        by_label = {label: int(count) for label, count in result.metrics[name].items() if count}
        print(f"{name}: {by_label}")
    print(f"Memory: {third:.1f} MiB in the third quarter and {last:.1f} in the last (medians)")
    print(f"Allocations held at the end: {held}. The server's exit status: {exit_status}")

    failures = [f"{count} times: {error}" for error, count in result.clients.errors.items()]
    if last > third * (1 + max_growth):
        failures.append("memory is still growing")
    if held:
        failures.append("allocations are held")
    if exit_status:
        failures.append("the server did not stop cleanly")
    if not result.clients.outcomes["replies"]:
        failures.append("no reply was served")
    return failures


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--device-cache", default="64MiB")
    parser.add_argument("--disk-cache", default="128MiB")
    parser.add_argument("--max-growth", type=float, default=0.02, help="as a share of memory")
    args = parser.parse_args()
    command = warmturn_command(
        f"--device-cache={args.device_cache}",
        f"--disk-cache={args.disk_cache}",
        "--metrics-key=metrics",
        *(f"--api-key={tenant}=key-{tenant}" for tenant in TENANTS),
    )
    try:
        with serving(command, args.model) as server:
            url = server.http.base_url
            result = asyncio.run(soak(url, server.process, args.seconds, args.clients))
            exit_status = server.stop()
            log = server.log().splitlines()
    except ServerError as error:
        raise SystemExit(str(error)) from None
    failures = report(result, exit_status, args.max_growth)
    failures += [line for line in log if " ERROR " in line]
    print("\n".join(failures) or "Passed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
