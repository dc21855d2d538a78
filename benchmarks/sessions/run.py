"""Starts a server, plays sessions against it, and prints their scores."""

from collections.abc import Collection
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.common.servers import serving
from benchmarks.sessions.player import REPLY_TOKENS, Player, Score
from benchmarks.sessions.script import Script
from benchmarks.sessions.shapes import SHAPES


def play_sessions(
    command: str,
    model: Path,
    script: Script,
    only: Collection[str] = SHAPES,
    reply_tokens: int = REPLY_TOKENS,
) -> dict[str, float]:
    """Print a line for each shape. Return the totals, and the server's peak memory in bytes."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    total = Score()
    with serving(command, model) as server:
        player = Player(server, tokenizer, script, reply_tokens)
        print(f"{'shape':20}{'needed':>8}{'avoidable':>11}{'seconds':>9}")
        for name, shape in SHAPES.items():
            if name not in only:
                continue
            score = player.play(shape)
            print(f"{name:20}{score.needed:8}{score.avoidable:11}{score.seconds:9.1f}", flush=True)
            total += score
        server.stop()  # saving the cache counts towards the peak
        return {
            "needed": total.needed,
            "avoidable": total.avoidable,
            "seconds": round(total.seconds, 2),
            "peak": server.peak_memory(),
        }
