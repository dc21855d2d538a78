"""Check the simulator against a live server, on an overload that is scaled down for a CPU.

    python -m benchmarks.live_overload [--model data/models/qwen35-tiny] [--seconds 240]

It first times the server's prefill and decode, and fits the simulator's machine to those alone. It
then plays made-up sessions with `warmturn bench` and in the simulator, under the baseline and under
session scheduling. The device cache is half of the sessions' working set. It needs an idle machine.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from math import ceil, inf
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

from benchmarks.common import paths
from benchmarks.common.cli import argument_parser, table_head, table_row
from benchmarks.common.client import Client, Vocabulary
from benchmarks.common.servers import HOST, serving, warmturn_command
from benchmarks.overload import BASELINE, SESSIONS, ramped, run_ample
from warmturn.core.spec import StateClass
from warmturn.models import read_cost, read_spec
from warmturn.settings import Settings, format_size
from warmturn.sim.closed_loop import ClosedLoop
from warmturn.sim.machine import Machine, Shape, Timer
from warmturn.sim.replay import replay
from warmturn.sim.setup import Setup
from warmturn.sim.traces.formats import read_traces
from warmturn.sim.traces.generate import generate

_BLOCK_TOKENS = 16
_BLOCKS_MERGED = 2  # a block here stands for this many of the full size
_TIME_SCALE = 1 / 20
_RAMP_SECONDS = 300 * _TIME_SCALE
_SESSIONS_FOR_EACH_ACTIVE = 10  # so that they do not run out
_STEP_TOKENS = 512
_DTYPE = "bfloat16"
# With one thread, the client has a core to itself. Packing is off, since the size that state packs
# to depends on its values, and these weights are random.
_SERVE_FLAGS = (
    *("--device", "cpu", "--dtype", _DTYPE, "--threads", "1", "--pack", "none"),
    *("--disk-cache", "0", "--step-tokens", str(_STEP_TOKENS)),
)
_STREAMS = 4
_DECODED_TOKENS = 200
_REPEATS = 5
_COLUMNS = ("Server", "Run", "Turns per hour", "Hit rate", "First token: mean", "p99", "Refused")


class Speeds(NamedTuple):
    """Seconds that a server took. A long history has `length` tokens."""

    length: int
    prefill: float  # of a long history
    one_short: float  # for a step that decodes one sequence
    several_short: float  # for a step that decodes `_STREAMS` of them
    several_long: float


def scaled_down(line: bytes) -> str:
    """Return a made-up session with fewer tokens and shorter pauses.

    Sub-agents, stop reasons and marks are left out, since `bench` cannot tell a server of those.
    """
    session = json.loads(line)
    token_scale = _BLOCK_TOKENS / (_BLOCKS_MERGED * session["block_size"])
    requests = [
        {
            "t": request["t"] * _TIME_SCALE,
            "api_time": request["api_time"] * _TIME_SCALE,
            "out": ceil(request["out"] * token_scale),
            "hash_ids": request["hash_ids"][_BLOCKS_MERGED - 1 :: _BLOCKS_MERGED],
        }
        for request in session["requests"]
        if "hash_ids" in request
    ]
    return json.dumps({"block_size": _BLOCK_TOKENS, "requests": requests})


def measure(client: Client, length: int) -> Speeds:
    prefill = median(length / client.prefill_rate(client.prompt(length)) for _ in range(_REPEATS))
    history = client.prompt(length)
    client.generate(history, 1)
    return Speeds(
        length,
        prefill,
        one_short=1 / client.decode_rate(_DECODED_TOKENS),
        several_short=_STREAMS / client.decode_rate(_DECODED_TOKENS, _STREAMS),
        several_long=_STREAMS / client.decode_rate(_DECODED_TOKENS, _STREAMS, history),
    )


def fit(shape: Shape, speeds: Speeds) -> Machine:
    """Return the machine on which the simulator's steps would take as long as the server's did."""
    kv_bytes = _STREAMS * speeds.length * shape.spec.nbytes(StateClass.FULL)
    reading_kv = speeds.several_long - speeds.several_short
    memory_rate = kv_bytes / reading_kv if reading_kv > 0 else inf
    sequence_overhead = max(0.0, speeds.several_short - speeds.one_short) / (_STREAMS - 1)
    reading = Timer(shape, Machine(flops=inf, memory_rate=memory_rate)).step([(0, 1)])
    step_overhead = max(0.0, speeds.one_short - sequence_overhead - reading)

    # On a machine that does one operation a second, the seconds of a prefill are its operations.
    operations = Timer(shape, Machine(flops=1, memory_rate=inf)).step([(0, speeds.length)])
    overheads = ceil(speeds.length / _STEP_TOKENS) * (step_overhead + sequence_overhead)
    return Machine(
        flops=operations / (speeds.prefill - overheads),
        memory_rate=memory_rate,
        step_overhead=step_overhead,
        sequence_overhead=sequence_overhead,
    )


def run_live(model: Path, trace: Path, spread: float, setup: Setup) -> dict[str, Any]:
    """Start a server like `setup`, and return the figures of `warmturn bench` against it."""
    assert setup.closed_loop
    command = warmturn_command(
        *_SERVE_FLAGS,
        *("--device-cache", str(setup.device_cache), "--queue-timeout", str(setup.queue_timeout)),
        *("--policy", setup.policy, "--scheduling", setup.scheduling),
    )
    endless = json.dumps({"logit_bias": Vocabulary(model).bias})
    with serving(command, model) as server:
        bench = [sys.executable, "-m", "warmturn", "bench", f"http://{HOST}:{server.port}"]
        bench += [str(trace), "--send", "ids", "--extra-body", endless, "--json", "--closed-loop"]
        bench += ["--spread", f"{spread:f}", "--duration", f"{setup.closed_loop.duration:f}"]
        bench += ["--active-sessions", str(setup.closed_loop.active_sessions)]
        # It exits with an error if any request was refused, and the table shows those.
        output = subprocess.run(bench, capture_output=True, text=True, check=False)
    if not output.stdout:
        raise SystemExit(output.stderr)
    figures: dict[str, Any] = json.loads(output.stdout)
    return figures


def _cells(figures: dict[str, Any], refused: int) -> list[str]:
    first_token = [f"{figures['ttft_seconds'][name]:.2f} s" for name in ("mean", "p99")]
    rate = f"{figures['turns_per_hour']:,.0f}"
    return [rate, f"{figures['hit_rate']:.1%}", *first_token, str(refused)]


def compare(model: Path, path: Path, active: int, seconds: float) -> None:
    """Write the sessions to `path`, and print the live and the simulated figures for them."""
    lines = generate(active * _SESSIONS_FOR_EACH_ACTIVE)
    path.write_text("\n".join(map(scaled_down, lines)))
    trace = ramped(read_traces([path]), active, _RAMP_SECONDS)
    shape = Shape(model.name, read_spec(str(model), _DTYPE), *read_cost(str(model)))
    length = int(mean(turn.length for turn in trace.turns)) * trace.unit
    with serving(warmturn_command(*_SERVE_FLAGS), model) as server:
        speeds = measure(Client(server, Vocabulary(model)), length)
    machine = fit(shape, speeds)
    print(
        f"Fitted: {machine.flops / 1e9:.1f} GFLOPS, {machine.memory_rate / 1e9:.1f} GB/s, "
        f"{machine.step_overhead * 1e3:.2f} ms a step, "
        f"{machine.sequence_overhead * 1e3:.2f} ms a sequence"
    )
    setup = Setup(
        0,
        step_tokens=_STEP_TOKENS,
        queue_timeout=Settings.queue_timeout * _TIME_SCALE,
        closed_loop=ClosedLoop(active, seconds),
        machine=machine,
    )
    working_set = run_ample(trace, shape, setup).working_set
    assert working_set
    print(f"The working set is {format_size(working_set)}\n\n{table_head(_COLUMNS)}", flush=True)
    for lever in (BASELINE, SESSIONS):
        sized = lever.applied(replace(setup, device_cache=working_set // 2))
        simulated = replay(trace, shape, sized)
        cells = _cells(simulated.to_json(), sum(simulated.refused.values()))
        print(table_row([lever.name, "Simulated", *cells]), flush=True)
        live = run_live(model, path, _RAMP_SECONDS * _SESSIONS_FOR_EACH_ACTIVE, sized)
        print(table_row([lever.name, "Live", *_cells(live, live["failed"])]), flush=True)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", type=Path, default=paths.MODELS / "qwen35-tiny")
    parser.add_argument("--sessions", type=int, default=16, help="how many are active at once")
    parser.add_argument("--seconds", type=float, default=240, help="for each of the live runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(args.model, Path(folder, "sessions.jsonl"), args.sessions, args.seconds)


if __name__ == "__main__":
    main()
