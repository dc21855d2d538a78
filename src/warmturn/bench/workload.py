"""Turns a trace into prompts that share prefixes exactly as the trace's requests do.

A trace has no text. Its prompts are lists of numbered units, each of which stands for a block of
tokens. Here each unit becomes pseudo-random words or token ids, the same ones every time.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from warmturn.errors import ConfigError
from warmturn.sim.traces.limits import PROMPT_TOKENS
from warmturn.sim.traces.trace import Trace, Turn

# Each word, with a space before it, should be one token in any vocabulary for English.
_WORDS = """the of and to in is that for it with as was on be at by this had not are but from or
have an they which one you were all we can her has there been if more when will would who so no
time year way day man world life hand part child eye place work week case point group number
fact water room area money story month book job word side kind head house service friend power
hour game line end law car city name team idea body back face level office door health art war
history party result change reason girl food air force foot boy age music market sense plan
field role table"""
_FIRST_ID = 300  # past the control tokens that most vocabularies begin with
# The (shift, multiplier) of each round of SplitMix64's hash.
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


@dataclass(frozen=True)
class Limits:
    """The flags that scale a trace down. None leaves it as it is."""

    block_tokens: int | None = None  # the tokens for each unit
    max_prompt: int | None = None
    max_reply: int | None = None
    max_requests: int | None = None


class Workload:
    """Owns the list of turns that are within the limits, and builds the request for each.

    `form` is "text" or "ids" for Completions, or "chat" for Chat Completions. Workloads with
    different values of `salt` share no prefix, so that one run cannot hit another's cache.
    """

    def __init__(self, trace: Trace, form: str, salt: str, limits: Limits) -> None:
        self.name = trace.name
        self.form = form
        self.salt = salt
        self.unit = limits.block_tokens or trace.unit  # the tokens for each unit
        self._max_reply = limits.max_reply
        longest = limits.max_prompt or np.inf
        fitting = [turn for turn in trace.turns if turn.length * self.unit <= longest]
        if not fitting:
            shortest = min(turn.length for turn in trace.turns) * self.unit
            raise ConfigError(
                f"the shortest prompt has {shortest:,} tokens: "
                "raise --max-prompt, or lower --block-tokens"
            )
        self.turns = fitting[: limits.max_requests]
        tokens = max(turn.length for turn in self.turns) * self.unit
        if tokens > PROMPT_TOKENS:
            raise ConfigError(
                f"a prompt of {tokens:,} tokens is longer than {PROMPT_TOKENS:,}: "
                "give --max-prompt, or lower --block-tokens"
            )
        self.skipped = len(trace.turns) - len(fitting)
        self._words = np.array([f" {word}" for word in _WORDS.split()], object)
        # For chat: the units at which some prompt ends, by the salt of its turn.
        last_units = defaultdict(list)
        if form == "chat":
            for turn in self.turns:
                last_units[turn.salt].append(int(turn.units()[turn.length - 1]))
        self._last_units = {salt: np.unique(units) for salt, units in last_units.items()}

    @property
    def route(self) -> str:
        return "chat/completions" if self.form == "chat" else "completions"

    def body(self, turn: Turn) -> dict[str, Any]:
        """Return the fields of a turn's request: its prompt or messages, and `max_tokens`."""
        units = turn.units()[: turn.length]
        words = self._word_indices(units, turn.salt)
        max_tokens = max(1, min(turn.reply, self._max_reply or turn.reply))
        if self.form == "ids":
            return {"prompt": (words + _FIRST_ID).ravel().tolist(), "max_tokens": max_tokens}
        if self.form == "text":
            return {"prompt": self._text(words), "max_tokens": max_tokens}
        # A message ends wherever any prompt does, so a history is cut the same way at every turn.
        cuts = np.flatnonzero(np.isin(units[:-1], self._last_units[turn.salt])) + 1
        messages = []
        for message_words in np.split(words, cuts):
            messages.append({"role": "user", "content": self._text(message_words)})
            messages.append({"role": "assistant", "content": "Go on."})
        return {"messages": messages[:-1], "max_tokens": max_tokens}

    def _text(self, word_indices: NDArray[np.int64]) -> str:
        return "".join(self._words[word_indices.ravel()].tolist()).lstrip()

    def _word_indices(self, units: NDArray[np.int32], turn_salt: str) -> NDArray[np.int64]:
        """Return the index of a word for each token of each unit, as [units, tokens].

        It is a hash of the unit's number, the token's offset in the unit, and both salts.
        """
        seed = xxh3_64_intdigest(f"{self.salt}\0{turn_salt}".encode(errors="surrogatepass"))
        offsets = np.arange(self.unit, dtype=np.uint64)
        bits = units.astype(np.uint64)[:, None] * np.uint64(self.unit) + offsets + np.uint64(seed)
        for shift, multiplier in _SPLITMIX_ROUNDS:
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
        return ((bits >> np.uint64(32)) % np.uint64(len(self._words))).astype(np.int64)
