"""Many clients that fork histories and disconnect, against a real server with small budgets.

It fails on an error, on a lease held at the end, or if memory still grows in the second half.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

MIB = 2**20
WORDS = ["file", "test", "value", "error", "line", "cache", "read", "write", "path", "state"]
TENANTS = ("a", "b", "c", "d")
LONGEST = 24  # messages in a history, before its client begins another


class Clients:
    def __init__(self, http, deadline):
        self.http, self.deadline = http, deadline
        self.outcomes, self.errors = Counter(), Counter()
        self.histories = {}  # each client's, for the others of its tenant to fork

    async def run(self, number):
        rng, tenant = random.Random(number), TENANTS[number % len(TENANTS)]
        history, started = [], 0
        while time.monotonic() < self.deadline:
            if not 0 < len(history) < LONGEST:
                history, started = [say(random.Random(tenant), "system", 200)], started + 1
            elif rng.random() < 0.25:
                others = [one for (owner, _), one in self.histories.items() if owner == tenant]
                source = rng.choice([history, rng.choice(others)])
                history = source[: rng.randrange(1, len(source) + 1, 2)]
                self.outcomes["forks"] += 1
            asked = [*history, say(rng, "user", rng.randint(5, 80))]
            reply = await self.ask(rng, asked, tenant, f"{number}-{started}")
            if reply is not None:
                history = [*asked, {"role": "assistant", "content": reply}]
            self.histories[tenant, number] = history
            await asyncio.sleep(rng.expovariate(2))

    async def ask(self, rng, messages, tenant, session):
        """Leave at a random time, or after a few events, or stay for the whole reply."""
        fate = rng.random()
        patience = rng.expovariate(1) if fate < 0.15 else None
        events = rng.randint(2, 6) if 0.15 <= fate < 0.3 else None
        body = {"messages": messages, "max_tokens": rng.randint(4, 24), "stream": True}
        body |= {"n": 2} if rng.random() < 0.05 else {}
        headers = {"x-api-key": f"key-{tenant}", "x-session-id": session}
        try:
            async with asyncio.timeout(patience):
                reply = await self.stream(body, headers, events)
        except TimeoutError:
            reply = None
        except (httpx.HTTPError, RuntimeError) as error:
            self.errors[repr(error)[:200]] += 1
            return None
        self.outcomes["disconnects" if reply is None else "replies"] += 1
        return reply

    async def stream(self, body, headers, events):
        text, rest, count = "", b"", 0
        async with self.http.stream(
            "POST", "/v1/chat/completions", json=body, headers=headers
        ) as r:
            if r.is_error:
                raise RuntimeError(f"{r.status_code}: {await r.aread()}")
            async for data in r.aiter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                for line in (line[6:] for line in lines if line.startswith(b"data: ")):
                    if line == b"[DONE]":
                        return text
                    if "error" in (event := json.loads(line)):
                        raise RuntimeError(event["error"])
                    for choice in event["choices"]:
                        text += "" if choice["index"] else choice["delta"].get("content") or ""
                    if (count := count + 1) == events:
                        return None
        raise RuntimeError("the stream was cut short")


def say(rng, role, words):
    return {"role": role, "content": " ".join(rng.choices(WORDS, k=words))}


async def scrape(http):
    """Each metric, summed over its labels and also by its first label's value."""
    response = await http.get("/metrics", headers={"x-api-key": "metrics"})
    totals = Counter()
    for family in text_string_to_metric_families(response.raise_for_status().text):
        for sample in family.samples:
            name = sample.name.removeprefix("warmturn_")
            totals[name] += sample.value
            totals[name, next(iter(sample.labels.values()), None)] += sample.value
    return totals


async def soak(url, server, args):
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=180, limits=limits, trust_env=False) as http:
        started, memory = time.monotonic(), []
        clients = Clients(http, started + args.seconds)
        tasks = [asyncio.create_task(clients.run(number)) for number in range(args.clients)]
        print("seconds  memory MiB  files  threads  replies  disconnects  errors  leases")
        for tick in range(1, 21):
            await asyncio.sleep(started + args.seconds * tick / 20 - time.monotonic())
            memory.append(server.memory_info().rss / MIB)
            leases, done = (await scrape(http))["leases"], clients.outcomes
            print(
                f"{time.monotonic() - started:7.0f}{memory[-1]:12.1f}{server.num_fds():7}"
                f"{server.num_threads():9}{done['replies']:9}{done['disconnects']:13}"
                f"{clients.errors.total():8}{leases:8.0f}",
                flush=True,
            )
        for task in tasks:
            task.cancel()  # all that are left disconnect at once
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result
        for _ in range(30):
            await asyncio.sleep(1)
            if not (metrics := await scrape(http))["leases"]:
                break
    return clients, memory, metrics


def wait_for_url(server, log):
    deadline = time.monotonic() + 300
    while server.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"Serving .* at (\S+)/v1\n", log.read_text()):
            return found[1]
        time.sleep(0.2)
    sys.exit(f"The server did not start:\n{log.read_text()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--device-cache", default="64MiB")
    parser.add_argument("--disk-cache", default="128MiB")
    parser.add_argument("--max-growth", type=float, default=0.02, help="as a share of memory")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "warmturn", "serve", args.model, "--port=0"]
        command += [f"--device-cache={args.device_cache}", f"--disk-cache={args.disk_cache}"]
        command += [f"--cache-dir={folder}/cache", "--metrics-key=metrics"]
        command += [f"--api-key={tenant}=key-{tenant}" for tenant in TENANTS]
        log = Path(folder, "log")
        with log.open("w") as sink, subprocess.Popen(command, stderr=sink) as server:
            try:
                url = wait_for_url(server, log)
                clients, memory, metrics = asyncio.run(soak(url, psutil.Process(server.pid), args))
                server.terminate()
                status = server.wait(90)
            finally:
                server.kill()
        complaints = [line for line in log.read_text().splitlines() if " ERROR " in line]

    earlier, last = statistics.median(memory[10:15]), statistics.median(memory[15:])
    print(", ".join(f"{count:,} {name}" for name, count in clients.outcomes.items()))
    for name in ("restored_tokens_total", "computed_tokens_total", "tier_faults_total"):
        parts = {key[1]: int(n) for key, n in metrics.items() if key[0] == name and n}
        print(f"{name}: {parts}")
    print(f"Memory: {earlier:.1f} MiB in the third quarter and {last:.1f} in the last (medians)")
    print(f"Leases held at the end: {metrics['leases']:.0f}. The server's exit status: {status}")
    failures = [f"{count} times: {error}" for error, count in clients.errors.items()] + complaints
    failures += ["memory is still growing"] * (last > earlier * (1 + args.max_growth))
    failures += ["leases are held"] * bool(metrics["leases"])
    failures += ["the server did not stop cleanly"] * bool(status)
    failures += ["no reply was served"] * (not clients.outcomes["replies"])
    print("\n".join(failures) or "Passed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
