"""Makes up agent sessions from a seed, as WEKA traces: tool loops, pauses, rewinds, sub-agents."""

import json
from collections.abc import Iterator
from itertools import count, islice
from random import Random
from typing import Any

_BLOCK = 64
_CONTEXT = 2500  # blocks: past this, an agent summarises its history
_PAUSE, _REWIND, _DELEGATE = 0.12, 0.25, 0.03  # chances at a turn; a rewind follows a pause


def generate(sessions: int, seed: int = 0) -> Iterator[bytes]:
    """One line of JSON for each session. The first n are the same for any number of sessions."""
    for number in range(sessions):
        random = Random(f"{seed}:{number}")
        turns = min(400, 2 + int(random.lognormvariate(3.2, 0.9)))
        session = _agent(random, count(1), turns, delegates=True)
        head = {"id": f"generated_{number}", "block_size": _BLOCK, "hash_id_scope": "local"}
        yield json.dumps(head | session, separators=(",", ":")).encode() + b"\n"


def _agent(random: Random, ids: Iterator[int], turns: int, delegates: bool) -> dict[str, Any]:
    def blocks(median: float) -> list[int]:
        return list(islice(ids, 1 + min(600, int(median * random.lognormvariate(0, 1)))))

    tools, system = random.randint(100, 220), random.randint(10, 60)
    preamble = list(islice(ids, tools + system))
    history, now = preamble + blocks(20), 0.0
    pauses: list[int] = []
    requests: list[dict[str, Any]] = []
    for turn in range(turns):
        pause = turn == turns - 1 or (delegates and random.random() < _PAUSE)
        reply = 1 + min(8000, int(random.lognormvariate(5.3, 0.9)))
        request = {"t": round(now, 3), "type": "n", "in": len(history) * _BLOCK, "out": reply}
        requests.append(
            request | {"hash_ids": history, "stop": "end_turn" if pause else "tool_use"}
        )
        now += 1 + reply / 60
        if pause:
            now += random.lognormvariate(4.5, 1.4)
            if pauses and random.random() < _REWIND:
                history = history[: random.choice(pauses[-4:])]
            pauses = [*(at for at in pauses if at < len(history)), len(history)]
        elif delegates and random.random() < _DELEGATE:
            helper = _agent(random, ids, random.randint(2, 15), delegates=False)
            requests.append({"t": round(now, 3), "type": "subagent", **helper})
            now += helper["requests"][-1]["t"] + 10
        else:
            now += random.lognormvariate(0.7, 1.2)
        if len(history) > _CONTEXT:
            history, pauses = preamble + blocks(60), []
        history = history + list(islice(ids, reply // _BLOCK)) + blocks(8)
    return {"tool_tokens": tools * _BLOCK, "system_tokens": system * _BLOCK, "requests": requests}
