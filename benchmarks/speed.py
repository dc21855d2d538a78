"""Measure warmturn and llama.cpp back to back, through their servers, on the same threads.

Each model is a Hugging Face folder that also holds the same weights, in F16, as `model.gguf`.
Default settings meet F16, and int8 meets Q8_0, which is written beside it as `q8.gguf`.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import speed_speculation
import torch
from sessions import play
from speed_ceilings import ceilings, demands
from speed_client import REPEATS, Client, Vocabulary
from speed_report import PROMPT, STREAMS, WIDTHS, Results, markdown, plot
from speed_servers import Llama, serving, warmturn

PAIRED = ("small", "rates", "deep", "sessions")
STEPS = ("ceilings", "speculation", *(f"{step}/{width}" for step in PAIRED for width in WIDTHS))


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.llama = Llama(args.llama, args.threads, args.flash_attn)
        self.vocabularies = {model: Vocabulary(model) for model in (args.large, args.small)}

    @contextmanager
    def client(self, command: str, model: Path) -> Iterator[Client]:
        with serving(command, model) as http:
            yield Client(http, self.vocabularies[model])

    def speculation(self) -> Results:
        model = self.args.small
        with (
            self.client(warmturn(16), model) as plain,
            self.client(warmturn(16, "--speculate", "ngram"), model) as ngram,
        ):
            return {"speculation": speed_speculation.compare(model, plain, ngram)}

    def small(self, width: int) -> Results:
        with (
            self.client(warmturn(width), self.args.small) as ours,
            self.client(self.llama.command(width, "-np", "1"), self.args.small) as peer,
        ):
            return {f"small/{width}": _in_turns(ours, peer, lambda each: each.decode_rate(64))}

    def large(self, width: int, rates: bool, deep: bool) -> Results:
        model, found = self.args.large, {}
        one = ["-np", "1", "-c", str(self.args.depth + 1024), "--slot-save-path", str(self.scratch)]
        many = ["-np", str(STREAMS), "-c", str(STREAMS * 256)]
        with (
            self.client(warmturn(width), model) as ours,
            self.client(self.llama.command(width, *one), model) as peer,
        ):
            if rates:
                found["decode"] = _in_turns(ours, peer, lambda each: each.decode_rate(16))
                found["prefill"] = _in_turns(
                    ours, peer, lambda each: each.prefill_rate(each.prompt(PROMPT))
                )
                with self.client(self.llama.command(width, *many), model) as wide:
                    found["streams"] = _in_turns(ours, wide, _streams_rate, repeats=1)
            if deep:
                found |= self._deep(ours, peer)
        return {f"{name}/{width}": pair for name, pair in found.items()}

    def _deep(self, ours: Client, peer: Client) -> Results:
        """llama.cpp computes the long history once in a run. The second width restores it, which
        leaves the cost of decoding as it is, and so has no figure for this prefill."""
        history = random.Random(1).choices(ours.vocabulary.plain, k=self.args.depth)
        prefill = {"warmturn": ours.prefill_rate(history)}
        saved = self.scratch / "history"
        if not saved.exists():
            prefill["llama.cpp"] = peer.prefill_rate(history)
        action = {"action": "restore" if saved.exists() else "save"}
        peer.http.post("/slots/0", params=action, json={"filename": saved.name}).raise_for_status()
        decode = _in_turns(ours, peer, lambda each: each.decode_rate(49, 1, history), repeats=1)
        return {"deep prefill": prefill, "deep decode": decode}

    def sessions(self, width: int) -> Results:
        commands = {"warmturn": warmturn(width), "llama.cpp": self.llama.command(width, "-np", "1")}
        player, model = self.args.player, self.args.large
        played = {name: play(player, model, name, serve) for name, serve in commands.items()}
        return {f"sessions/{width}": played}


def _streams_rate(client: Client) -> float:
    client.decode_rate(2 * REPEATS + 6, STREAMS)  # a warm-up at this batch size
    return client.decode_rate(28, STREAMS)


def _in_turns(ours: Client, peer: Client, measure, repeats: int = REPEATS) -> dict[str, float]:
    """One server idles while the other works, so that the machine's drift falls on both."""
    first, second = zip(*((measure(ours), measure(peer)) for _ in range(repeats)), strict=True)
    return {"warmturn": median(first), "llama.cpp": median(second)}


def _plan(bench: Bench, steps: set[str]) -> Iterator[tuple[str, partial[Results]]]:
    """Short steps come first."""
    if "ceilings" in steps:
        yield "ceilings", partial(lambda: {"ceilings": ceilings()})
    if "speculation" in steps:
        yield "speculation", partial(bench.speculation)
    for width in WIDTHS:
        if f"small/{width}" in steps:
            yield f"small/{width}", partial(bench.small, width)
    for width in WIDTHS:
        names = [f"rates/{width}", f"deep/{width}"]
        if chosen := [name for name in names if name in steps]:
            yield " ".join(chosen), partial(bench.large, width, *(n in steps for n in names))
    for width in WIDTHS:
        if f"sessions/{width}" in steps:
            yield f"sessions/{width}", partial(bench.sessions, width)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("large", type=Path, help="the Qwen folder")
    add("small", type=Path, help="the SmolLM2 folder")
    add("--player", type=Path, required=True, help="agent_sessions.py")
    add("--llama", type=Path, required=True, help="the bin folder of a native llama.cpp build")
    add("--out", type=Path, default=Path("speed.json"), help="the plot goes beside it, as .svg")
    add(
        "--only",
        nargs="*",
        choices=[*STEPS, *PAIRED],
        help="run these steps, and keep the other results in --out; with none, just report",
    )
    add("--threads", type=int, default=torch.get_num_threads())
    add("--depth", type=int, default=8000)
    add("--flash-attn", choices=["on", "off", "auto"], default="auto", help="llama.cpp's setting")
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    torch.set_num_threads(args.threads)
    wanted = STEPS if args.only is None else args.only
    steps = {step for step in STEPS if step in wanted or step.partition("/")[0] in wanted}
    setup = {"threads": args.threads, "depth": args.depth}
    setup["demands"] = {"large": demands(args.large), "small": demands(args.small)}
    merging = args.only is not None and args.out.exists()
    results = json.loads(args.out.read_text()) if merging else dict(setup)
    if any(results.get(name) != value for name, value in setup.items()):
        raise SystemExit(f"{args.out} was measured with other models, threads or depth")
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        if any(step.endswith("/8") for step in steps):
            for model in (args.large, args.small):
                bench.llama.quantize(model)
        for name, step in _plan(bench, steps):
            started = time.monotonic()
            try:
                results |= (found := step())
            except (Exception, SystemExit) as error:  # the other steps are still worth having
                failed.append(name)
                found = f"failed: {error}"
            args.out.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{name} ({time.monotonic() - started:.0f} s): {found}", file=sys.stderr)
    args.out.with_suffix(".svg").write_text(plot(results))
    print(markdown(results))
    if failed:
        raise SystemExit(f"these steps failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
