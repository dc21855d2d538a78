"""What the two engines' replays share: their settings, their requests and their clock."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from benchmarks.workload import Workload

TRACE_BLOCK = 64  # tokens that one id of a WEKA trace stands for

# Qwen3-Next-80B in bfloat16 has 24 KiB of KV for each token, and 72 MiB in a recurrent snapshot.
_BLOCKS_PER_GIB = 2**30 / (TRACE_BLOCK * 24 * 1024)
SNAPSHOT_BLOCKS = 48

_PARTIAL_BLOCK_TOKEN = 5
_REPLY_TOKEN = 6
_FIRST_SESSION_TOKEN = 10
_SESSION_STRIDE = 1000  # more than there are sessions


@dataclass(frozen=True)
class Settings:
    gib: int  # of the one tier
    tuned: bool  # whether the engine's own option for hybrid models is on
    plugin: bool
    # At full length a block is its 64 tokens. Otherwise one token stands for it, and every size
    # that the engine counts in tokens is divided by 64 too.
    full_length: bool

    @property
    def blocks(self) -> float:
        """How many of the trace's blocks of KV would fill the tier."""
        return self.gib * _BLOCKS_PER_GIB

    @property
    def tokens_per_block(self) -> int:
        return TRACE_BLOCK if self.full_length else 1

    @property
    def prefill_chunk(self) -> int:
        """8,192 tokens at full length."""
        return 128 * self.tokens_per_block

    @property
    def longest_sequence(self) -> int:
        return 2**20 if self.full_length else 2**17


class TraceRequest(NamedTuple):
    session: int
    prompt: list[int]
    reply: list[int]


class Stopwatch:
    """Adds up the CPU time that this thread spends inside `with stopwatch:`."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._started = 0.0

    def __enter__(self) -> None:
        self._started = time.thread_time()

    def __exit__(self, *error: object) -> None:
        self.seconds += time.thread_time() - self._started


class Replay(Protocol):
    """One engine's scheduler and cache, with no model behind them."""

    # Whether each prompt needs a token for its partial last block, which the traces leave out.
    needs_partial_block: bool
    # Runs while the engine's own code does.
    stopwatch: Stopwatch

    def serve(self, request_id: str, request: TraceRequest) -> int:
        """Serve one request alone, to its end. Return how many prompt tokens were hits."""

    def close(self) -> None: ...


def requests_of(
    workload: Workload, settings: Settings, with_partial_block: bool
) -> Iterator[TraceRequest]:
    """Yield the workload as token ids. A reply is one token, or the mean at full length."""
    turns = workload.trace.turns
    reply_tokens = 1
    if settings.full_length:
        reply_tokens = sum(turn.reply for turn in turns) // len(turns)
    for turn in turns:
        session = workload.session_numbers[turn.salt]
        blocks = turn.units()
        tokens = blocks + _SESSION_STRIDE
        # Block ids are local to a session, so the first token also says which session this is.
        tokens[0] = _FIRST_SESSION_TOKEN + session + _SESSION_STRIDE * blocks[0]
        prompt = tokens.repeat(settings.tokens_per_block).tolist()
        if with_partial_block:
            prompt.append(_PARTIAL_BLOCK_TOKEN)
        yield TraceRequest(session, prompt, [_REPLY_TOKEN] * reply_tokens)
