"""Times streamed completions at the client. Every server gets the same requests."""

import json
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

from tokenizers import Tokenizer

from benchmarks.common.servers import Server, ServerError

REPEATS = 3
_SHORT_PROMPT = 8  # tokens before a reply whose decode is timed
_MOST_BIASES = 1024  # that warmturn accepts in one request


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    computed: int  # prompt tokens that were not cached
    sent: float
    times: list[float]  # when each piece of text arrived, on the same clock as `sent`

    @property
    def prefill_rate(self) -> float:
        return self.computed / (self.times[0] - self.sent)

    @property
    def decode_rate(self) -> float:
        return (self.tokens - 1) / (self.times[-1] - self.times[0])

    def decode_rate_between(self, start: float, end: float) -> float:
        """Cut that period into a few stretches, and return the median of their rates."""
        times = [arrival for arrival in self.times if start <= arrival <= end]
        if len(times) <= REPEATS:
            raise ServerError("the streams did not run at the same time")
        cuts = [(len(times) - 1) * stretch // REPEATS for stretch in range(REPEATS + 1)]
        pieces_a_second = median(
            (last - first) / (times[last] - times[first]) for first, last in pairwise(cuts)
        )
        return pieces_a_second * self.tokens / len(self.times)


class Vocabulary:
    """The tokens that prompts are drawn from, and a logit bias that makes replies easy to time."""

    def __init__(self, model: Path) -> None:
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        tokens = range(tokenizer.get_vocab_size())
        texts = tokenizer.decode_batch([[token] for token in tokens])
        self.words = [token for token in tokens if texts[token].strip().isalpha()]
        # Special tokens end a reply or print nothing, and servers hold back part of a character.
        special = list(tokenizer.get_added_tokens_decoder())
        partial_characters = [token for token in tokens if "\ufffd" in texts[token]]
        banned = (special + partial_characters)[:_MOST_BIASES]
        self.bias = {str(token): -100 for token in banned}


class Client:
    """Owns the seeded source of one server's prompts. It warms the server up when it is made."""

    def __init__(self, server: Server, vocabulary: Vocabulary) -> None:
        self.server = server
        self.vocabulary = vocabulary
        self._random = random.Random(0)
        self.generate(self.prompt(64), 8)

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(self.vocabulary.words, k=length)

    def complete(self, prompt: list[int], max_tokens: int, **fields: object) -> Reply:
        """Stream one greedy reply. `fields` are added to the request's body."""
        body = {
            "model": self.server.model_name,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        texts = []
        times = []
        usage = None
        sent = time.perf_counter()
        with self.server.http.stream("POST", "/v1/completions", json=body) as response:
            if response.is_error:
                raise ServerError(f"HTTP {response.status_code}: {response.read()[:300]!r}")
            for line in response.iter_lines():
                if not line.startswith("data: {"):
                    continue
                arrival = time.perf_counter()
                event = json.loads(line.removeprefix("data: "))
                usage = event.get("usage") or usage
                if text := "".join(choice["text"] for choice in event.get("choices", ())):
                    texts.append(text)
                    times.append(arrival)
        if not usage or not times or usage["prompt_tokens"] != len(prompt):
            raise ServerError(f"a prompt of {len(prompt)} tokens got {texts} and usage {usage}")
        computed = len(prompt) - usage["prompt_tokens_details"]["cached_tokens"]
        return Reply("".join(texts), usage["completion_tokens"], computed, sent, times)

    def generate(self, prompt: list[int], tokens: int) -> Reply:
        """Stream a reply of exactly this many tokens."""
        reply = self.complete(prompt, tokens, logit_bias=self.vocabulary.bias)
        if reply.tokens != tokens:
            raise ServerError(f"a reply ended after {reply.tokens} of {tokens} tokens")
        return reply

    def prefill_rate(self, prompt: list[int]) -> float:
        return self.generate(prompt, 1).prefill_rate

    def decode_rate(self, tokens: int, streams: int = 1, history: Sequence[int] = ()) -> float:
        """Return the sum of the streams' rates, over the time in which all were decoding."""
        prompts = [[*history, *self.prompt(_SHORT_PROMPT)] for _ in range(streams)]
        with ThreadPoolExecutor(streams) as pool:
            replies = list(pool.map(lambda prompt: self.generate(prompt, tokens), prompts))
        start = max(reply.times[0] for reply in replies)
        end = min(reply.times[-1] for reply in replies)
        return sum(reply.decode_rate_between(start, end) for reply in replies)
