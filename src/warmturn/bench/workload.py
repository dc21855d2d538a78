"""Turns a trace's units into prompts that share prefixes exactly as the units do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from warmturn.errors import ConfigError
from warmturn.sim.traces.limits import PROMPT_TOKENS
from warmturn.sim.traces.trace import Segments, Trace, Turn

# Each, after a space, is meant to be one token in any vocabulary for English.
_WORDS = """the of and to in is that for it with as was on be at by this had not are but from or
have an they which one you were all we can her has there been if more when will would who so no
time year way day man world life hand part child eye place work week case point group number
fact water room area money story month book job word side kind head house service friend power
hour game line end law car city name team idea body back face level office door health art war
history party result change reason girl food air force foot boy age music market sense plan
field role table"""
_FIRST_ID = 300  # past the control tokens that most vocabularies begin with


@dataclass(frozen=True)
class Limits:
    block_tokens: int | None = None
    max_prompt: int | None = None
    max_reply: int | None = None
    max_requests: int | None = None


class Kin(NamedTuple):
    shared: int  # units that an earlier prompt had
    source: int | None  # the turn that brought the last of them


def ancestry(turns: Sequence[Turn]) -> list[Kin]:
    """Replies do not count: the server's will differ from the trace's."""
    by_salt = defaultdict(list)
    for index, turn in enumerate(turns):
        by_salt[turn.salt].append(index)
    found = {}
    for indices in by_salt.values():
        prompts = [turns[index].head(turns[index].length) for index in indices]
        segments = Segments(prompts)
        brought = np.zeros(len(segments.sizes), np.int32)  # by segment: a turn's index, plus one
        for index, prompt in zip(indices, prompts, strict=True):
            path = segments.of(prompt)
            known = int(np.append(brought[path], 0).argmin())
            source = int(brought[path[known - 1]]) - 1 if known else None
            found[index] = Kin(int(segments.sizes[path[:known]].sum()), source)
            brought[path[known:]] = index + 1
    return [found[index] for index in range(len(turns))]


class Workload:
    """`form` is text or ids, for Completions, or chat. Runs of different `salt` share nothing."""

    def __init__(self, trace: Trace, form: str, salt: str, limits: Limits) -> None:
        self.name, self.form, self.salt = trace.name, form, salt
        self.unit, self._max_reply = limits.block_tokens or trace.unit, limits.max_reply
        longest = limits.max_prompt or np.inf
        fitting = [turn for turn in trace.turns if turn.length * self.unit <= longest]
        if not fitting:
            shortest = min(turn.length for turn in trace.turns) * self.unit
            raise ConfigError(
                f"the shortest prompt has {shortest:,} tokens: "
                "raise --max-prompt, or lower --block-tokens"
            )
        self.turns = fitting[: limits.max_requests]
        if (tokens := max(turn.length for turn in self.turns) * self.unit) > PROMPT_TOKENS:
            raise ConfigError(
                f"a prompt of {tokens:,} tokens is longer than {PROMPT_TOKENS:,}: "
                "give --max-prompt, or lower --block-tokens"
            )
        self.skipped = len(trace.turns) - len(fitting)
        self._words = np.array([f" {word}" for word in _WORDS.split()], object)
        ends = defaultdict(list)
        for turn in self.turns if form == "chat" else ():
            ends[turn.salt].append(int(turn.units()[turn.length - 1]))
        self._ends = {salt: np.unique(units) for salt, units in ends.items()}

    @property
    def route(self) -> str:
        return "chat/completions" if self.form == "chat" else "completions"

    def body(self, turn: Turn) -> dict[str, Any]:
        units = turn.units()[: turn.length]
        picks = self._picks(units, turn.salt)
        reply = {"max_tokens": max(1, min(turn.reply, self._max_reply or turn.reply))}
        if self.form == "ids":
            return {"prompt": (picks + _FIRST_ID).ravel().tolist(), **reply}
        if self.form == "text":
            return {"prompt": self._text(picks), **reply}
        # A message ends wherever any prompt does, so a history is cut the same way at every turn.
        cuts = np.flatnonzero(np.isin(units[:-1], self._ends[turn.salt])) + 1
        messages = []
        for part in np.split(picks, cuts):
            messages.append({"role": "user", "content": self._text(part)})
            messages.append({"role": "assistant", "content": "Go on."})
        return {"messages": messages[:-1], **reply}

    def _text(self, picks: NDArray[np.int64]) -> str:
        return "".join(self._words[picks.ravel()].tolist()).lstrip()

    def _picks(self, units: NDArray[np.int32], scope: str) -> NDArray[np.int64]:
        """A row of word numbers for each unit, by SplitMix64's mix of the token's own number."""
        seed = xxh3_64_intdigest(f"{self.salt}\0{scope}".encode(errors="surrogatepass"))
        places = np.arange(self.unit, dtype=np.uint64)
        bits = units.astype(np.uint64)[:, None] * np.uint64(self.unit) + places + np.uint64(seed)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return ((bits >> np.uint64(32)) % np.uint64(len(self._words))).astype(np.int64)
