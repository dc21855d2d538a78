"""The steps of the speed benchmark. Each starts its servers, and measures them in turns."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.common.client import REPEATS, Client, Vocabulary
from benchmarks.common.servers import serving, warmturn_command
from benchmarks.llama import Llama
from benchmarks.sessions.run import play_sessions
from benchmarks.sessions.script import Script
from benchmarks.speed import speculation
from benchmarks.speed.report import PROMPT, STREAMS, Results

_GGUF_FILES = {16: "model.gguf", 8: "q8.gguf"}


@dataclass(frozen=True)
class Comparison:
    """In each step, `bits` is the width of the weights: 16 or 8."""

    large_model: Path
    small_model: Path
    depth: int  # tokens in the long history
    llama: Llama
    llama_flags: tuple[str, ...]
    scratch: Path  # where llama.cpp saves the long history's state

    def write_8_bit_weights(self) -> None:
        for model in (self.large_model, self.small_model):
            if not (target := model / _GGUF_FILES[8]).exists():
                self.llama.quantize(model / _GGUF_FILES[16], target, "Q8_0")

    def speculation(self) -> Results:
        model = self.small_model
        with (
            _client(warmturn_command(), model) as plain,
            _client(warmturn_command("--speculate", "ngram"), model) as ngram,
        ):
            return {"speculation": speculation.compare(model, plain, ngram)}

    def small(self, bits: int) -> Results:
        with (
            _client(_warmturn(bits), self.small_model) as ours,
            _client(self._llama(bits, "-np", "1"), self.small_model) as peer,
        ):
            return {f"small/{bits}": _in_turns(ours, peer, lambda client: client.decode_rate(64))}

    def large(self, bits: int, rates: bool, deep: bool) -> Results:
        model = self.large_model
        context = str(self.depth + 1024)
        one_slot = ["-np", "1", "-c", context, "--slot-save-path", str(self.scratch)]
        many_slots = ["-np", str(STREAMS), "-c", str(STREAMS * 256)]
        results = {}
        with (
            _client(_warmturn(bits), model) as ours,
            _client(self._llama(bits, *one_slot), model) as peer,
        ):
            if rates:
                results["decode"] = _in_turns(ours, peer, lambda client: client.decode_rate(16))
                results["prefill"] = _in_turns(ours, peer, _prefill_rate)
                with _client(self._llama(bits, *many_slots), model) as batching_peer:
                    results["streams"] = _in_turns(ours, batching_peer, _streams_rate, repeats=1)
            if deep:
                results |= self._deep(ours, peer)
        return {f"{name}/{bits}": pair for name, pair in results.items()}

    def sessions(self, bits: int) -> Results:
        commands = {"warmturn": _warmturn(bits), "llama.cpp": self._llama(bits, "-np", "1")}
        totals = {}
        for name, command in commands.items():
            print(name, flush=True)
            totals[name] = play_sessions(command, self.large_model, Script())
        return {f"sessions/{bits}": totals}

    def _deep(self, ours: Client, peer: Client) -> Results:
        """Measure the prefill of a long history, and decode after it.

        llama.cpp computes the history only once in a run, and restores it for the second width.
        That leaves its decode as it is, but gives no prefill figure for that width.
        """
        history = random.Random(1).choices(ours.vocabulary.words, k=self.depth)
        prefill = {"warmturn": ours.prefill_rate(history)}
        saved = self.scratch / "history"
        if saved.exists():
            action = "restore"
        else:
            action = "save"
            prefill["llama.cpp"] = peer.prefill_rate(history)
        response = peer.server.http.post(
            "/slots/0", params={"action": action}, json={"filename": saved.name}
        )
        response.raise_for_status()
        decode = _in_turns(
            ours, peer, lambda client: client.decode_rate(49, history=history), repeats=1
        )
        return {"deep prefill": prefill, "deep decode": decode}

    def _llama(self, bits: int, *flags: str) -> str:
        return self.llama.server_command(_GGUF_FILES[bits], *self.llama_flags, *flags)


def _warmturn(bits: int) -> str:
    if bits == 8:
        return warmturn_command("--quantization", "int8")
    return warmturn_command()


@contextmanager
def _client(command: str, model: Path) -> Iterator[Client]:
    with serving(command, model) as server:
        yield Client(server, Vocabulary(model))


def _prefill_rate(client: Client) -> float:
    return client.prefill_rate(client.prompt(PROMPT))


def _streams_rate(client: Client) -> float:
    client.decode_rate(2 * REPEATS + 6, STREAMS)  # a warm-up at this batch size
    return client.decode_rate(28, STREAMS)


def _in_turns(
    ours: Client, peer: Client, measure: Callable[[Client], float], repeats: int = REPEATS
) -> dict[str, float]:
    """Return each server's median. They take turns, so the machine's drift falls on both."""
    our_rates = []
    peer_rates = []
    for _ in range(repeats):
        our_rates.append(measure(ours))
        peer_rates.append(measure(peer))
    return {"warmturn": median(our_rates), "llama.cpp": median(peer_rates)}
