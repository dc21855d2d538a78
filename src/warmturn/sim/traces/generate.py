"""Generates agent sessions in WEKA's format, with tool loops, pauses, rewinds and sub-agents.

A seed must always give the same trace, so the order of the random draws must not change.
"""

import json
from collections.abc import Iterator
from itertools import count, islice
from random import Random
from typing import Any

_BLOCK_TOKENS = 64
_DECODE_TOKENS_PER_SECOND = 60

# The chances, at each turn, that the agent ends its turn and waits for the user, and otherwise that
# it starts a sub-agent. After a wait, the user may rewind to where one of the last few waits was.
_PAUSE_CHANCE = 0.12
_SUBAGENT_CHANCE = 0.03
_REWIND_CHANCE = 0.25
_REWIND_CHOICES = 4

# The mu and sigma of log-normal distributions.
_TURNS = (3.2, 0.9)
_REPLY_TOKENS = (5.3, 0.9)
_PAUSE_SECONDS = (4.5, 1.4)
_TOOL_SECONDS = (0.7, 1.2)
_MAX_TURNS = 400
_MAX_REPLY_TOKENS = 8000

# The bounds of uniform distributions.
_TOOL_BLOCKS = (100, 220)
_SYSTEM_BLOCKS = (10, 60)
_SUBAGENT_TURNS = (2, 15)
_AFTER_SUBAGENT_SECONDS = 10  # from its last request to its parent's next

# The median sizes of messages.
_TASK_BLOCKS = 20
_INPUT_BLOCKS = 8  # a tool's result, or the user's next message
_SUMMARY_BLOCKS = 60
_MAX_MESSAGE_BLOCKS = 600
_CONTEXT_BLOCKS = 2500  # a longer history is replaced by a summary


def generate(sessions: int, seed: int = 0) -> Iterator[bytes]:
    """Yield one line of JSON for each session. Asking for more leaves the earlier ones the same."""
    for number in range(sessions):
        random = Random(f"{seed}:{number}")
        turns = min(_MAX_TURNS, 2 + int(random.lognormvariate(*_TURNS)))
        session = {
            "id": f"generated_{number}",
            "block_size": _BLOCK_TOKENS,
            "hash_id_scope": "local",
            **_agent(random, count(1), turns, is_main=True),
        }
        yield json.dumps(session, separators=(",", ":")).encode() + b"\n"


def _agent(random: Random, ids: Iterator[int], turns: int, is_main: bool) -> dict[str, Any]:
    """Return one agent's requests. Only the main agent waits for the user or starts sub-agents."""

    def new_blocks(number: int) -> list[int]:
        return list(islice(ids, number))

    def message(median_blocks: float) -> list[int]:
        size = int(median_blocks * random.lognormvariate(0, 1))
        return new_blocks(1 + min(_MAX_MESSAGE_BLOCKS, size))

    tool_blocks = random.randint(*_TOOL_BLOCKS)
    system_blocks = random.randint(*_SYSTEM_BLOCKS)
    preamble = new_blocks(tool_blocks + system_blocks)
    history = preamble + message(_TASK_BLOCKS)
    now = 0.0
    pause_lengths: list[int] = []  # the history's length at each earlier wait for the user
    requests: list[dict[str, Any]] = []
    for turn in range(turns):
        pauses = turn == turns - 1 or (is_main and random.random() < _PAUSE_CHANCE)
        reply_tokens = 1 + min(_MAX_REPLY_TOKENS, int(random.lognormvariate(*_REPLY_TOKENS)))
        reply_seconds = 1 + reply_tokens / _DECODE_TOKENS_PER_SECOND
        requests.append(
            {
                "t": round(now, 3),
                "type": "n",
                "in": len(history) * _BLOCK_TOKENS,
                "out": reply_tokens,
                "hash_ids": history,
                "stop": "end_turn" if pauses else "tool_use",
                "api_time": round(reply_seconds, 3),
            }
        )
        now += reply_seconds
        if pauses:
            now += random.lognormvariate(*_PAUSE_SECONDS)
            if pause_lengths and random.random() < _REWIND_CHANCE:
                history = history[: random.choice(pause_lengths[-_REWIND_CHOICES:])]
            pause_lengths = [length for length in pause_lengths if length < len(history)]
            pause_lengths.append(len(history))
        elif is_main and random.random() < _SUBAGENT_CHANCE:
            subagent = _agent(random, ids, random.randint(*_SUBAGENT_TURNS), is_main=False)
            requests.append({"t": round(now, 3), "type": "subagent", **subagent})
            now += subagent["requests"][-1]["t"] + _AFTER_SUBAGENT_SECONDS
        else:
            now += random.lognormvariate(*_TOOL_SECONDS)
        if len(history) > _CONTEXT_BLOCKS:
            history = preamble + message(_SUMMARY_BLOCKS)
            pause_lengths = []
        # This must be a new list, since the request above holds the old one.
        history = history + new_blocks(reply_tokens // _BLOCK_TOKENS) + message(_INPUT_BLOCKS)
    return {
        "tool_tokens": tool_blocks * _BLOCK_TOKENS,
        "system_tokens": system_blocks * _BLOCK_TOKENS,
        "requests": requests,
    }
