"""Times streamed completions at the client. Every server gets the same requests."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import httpx
from tokenizers import Tokenizer

REPEATS = 3
SHORT_PROMPT = 8


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    cached: int
    # When each piece of text came, on the clock of `sent`.
    times: list[float]
    sent: float

    @property
    def rate(self) -> float:
        return (self.tokens - 1) / (self.times[-1] - self.times[0])

    def rate_between(self, start: float, end: float) -> float:
        """The median over a few stretches of the reply."""
        times = [at for at in self.times if start <= at <= end]
        if len(times) <= REPEATS:
            raise RuntimeError("the streams did not run at the same time")
        cuts = [(len(times) - 1) * part // REPEATS for part in range(REPEATS + 1)]
        pieces = median((last - at) / (times[last] - times[at]) for at, last in pairwise(cuts))
        return pieces * self.tokens / len(self.times)


class Vocabulary:
    def __init__(self, model: Path) -> None:
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        ids = range(tokenizer.get_vocab_size())
        texts = tokenizer.decode_batch([[token] for token in ids])
        self.plain = [token for token in ids if texts[token].strip().isalpha()]
        # Special tokens end a reply or print nothing, and servers hold back part of a character.
        added = list(tokenizer.get_added_tokens_decoder())
        partial = [token for token in ids if "\ufffd" in texts[token]]
        self.bias = dict.fromkeys(map(str, (added + partial)[:1024]), -100)


class Client:
    def __init__(self, http: httpx.Client, vocabulary: Vocabulary) -> None:
        self.http, self.vocabulary = http, vocabulary
        self.name = http.get("/v1/models").json()["data"][0]["id"]
        self.random = random.Random(0)
        self.generate(self.prompt(64), 8)  # a warm-up

    def prompt(self, length: int) -> list[int]:
        return self.random.choices(self.vocabulary.plain, k=length)

    def complete(self, prompt: list[int], tokens: int, **fields: object) -> Reply:
        body = {"model": self.name, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **fields}
        texts, times, usage, sent = [], [], None, time.perf_counter()
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            if response.is_error:
                raise RuntimeError(f"HTTP {response.status_code}: {response.read()[:300]!r}")
            for line in response.iter_lines():
                if not line.startswith("data: {"):
                    continue
                now, event = time.perf_counter(), json.loads(line.removeprefix("data: "))
                usage = event.get("usage") or usage
                if text := "".join(choice["text"] for choice in event.get("choices", ())):
                    texts.append(text)
                    times.append(now)
        if not usage or not times or usage["prompt_tokens"] != len(prompt):
            raise RuntimeError(f"a prompt of {len(prompt)} tokens got {texts} and usage {usage}")
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Reply("".join(texts), usage["completion_tokens"], cached, times, sent)

    def generate(self, prompt: list[int], tokens: int) -> Reply:
        reply = self.complete(prompt, tokens, logit_bias=self.vocabulary.bias)
        if reply.tokens != tokens:
            raise RuntimeError(f"a reply ended after {reply.tokens} of {tokens} tokens")
        return reply

    def prefill_rate(self, prompt: list[int]) -> float:
        reply = self.generate(prompt, 1)
        return (len(prompt) - reply.cached) / (reply.times[0] - reply.sent)

    def decode_rate(self, tokens: int, streams: int = 1, history: list[int] | None = None) -> float:
        """The streams' rates added up, over the time in which all of them were decoding."""
        prompts = [(history or []) + self.prompt(SHORT_PROMPT) for _ in range(streams)]
        with ThreadPoolExecutor(streams) as pool:
            replies = list(pool.map(lambda prompt: self.generate(prompt, tokens), prompts))
        start = max(reply.times[0] for reply in replies)
        end = min(reply.times[-1] for reply in replies)
        return sum(reply.rate_between(start, end) for reply in replies)
