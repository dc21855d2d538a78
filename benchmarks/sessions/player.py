"""Sends conversations to a server, and counts the prompt tokens that it computed."""

import copy
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from benchmarks.common.servers import Server, ServerError
from benchmarks.sessions.script import TOOLS, Messages, Script

REPLY_TOKENS = 8
# Servers render a template a little differently. Past this share, the prompt is another prompt.
_LENGTH_TOLERANCE = 0.02


@dataclass
class Score:
    needed: int = 0  # tokens past the longest prefix that a prompt shares with an earlier one
    computed: int = 0  # tokens that the server did not report as cached
    seconds: float = 0.0

    @property
    def avoidable(self) -> int:
        return self.computed - self.needed

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.needed + other.needed, self.computed + other.computed, self.seconds + other.seconds
        )


class Player:
    """Owns the prompts that have been sent so far, and the score of the session being played."""

    def __init__(
        self, server: Server, tokenizer: Any, script: Script, reply_tokens: int = REPLY_TOKENS
    ) -> None:
        self.script = script
        self._server = server
        self._model_name = server.model_name
        self._tokenizer = tokenizer
        self._reply_tokens = reply_tokens
        self._prompts: list[list[int]] = []
        self._score = Score()

    def play(self, shape: Callable[["Player"], None]) -> Score:
        self._score = Score()
        started = time.perf_counter()
        shape(self)
        self._score.seconds += time.perf_counter() - started
        return self._score

    def send(self, *conversations: Messages) -> None:
        """Send the conversations at the same time, and wait for their replies."""
        lengths = [self._count_needed(messages) for messages in conversations]
        with ThreadPoolExecutor(len(conversations)) as pool:
            usages = list(pool.map(self._post, conversations))
        for length, usage in zip(lengths, usages, strict=True):
            if abs(usage["prompt_tokens"] - length) > _LENGTH_TOLERANCE * length:
                raise ServerError(f"a prompt of {length} tokens became {usage['prompt_tokens']}")
            self._score.computed += length - usage["prompt_tokens_details"]["cached_tokens"]

    def call_tools(self, messages: Messages, steps: int) -> Messages:
        """Send `messages`, then again after each of `steps` tool calls. Return the last sent."""
        self.send(messages)
        for _ in range(steps):
            messages = messages + self.script.tool_step()
            self.send(messages)
        return messages

    def restart_server(self) -> None:
        """Restart the server. The time that this takes is left out of the score."""
        started = time.perf_counter()
        self._server.restart()
        self._score.seconds -= time.perf_counter() - started

    def _count_needed(self, messages: Messages) -> int:
        """Score the tokens that a perfect cache would compute. Return the prompt's length."""
        prompt = self._tokenizer.apply_chat_template(
            messages, tools=TOOLS, add_generation_prompt=True, return_dict=False
        )
        shared = max((_common_length(prompt, earlier) for earlier in self._prompts), default=0)
        # Even a repeated prompt computes its last token, for the logits.
        self._score.needed += max(len(prompt) - shared, 1)
        self._prompts.append(prompt)
        return len(prompt)

    def _post(self, messages: Messages) -> Any:
        """Ask for a greedy reply, and return its `usage`."""
        # A chat template takes a call's arguments as an object, and the API as a string.
        messages = copy.deepcopy(messages)
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        body = {
            "model": self._model_name,
            "messages": messages,
            "tools": TOOLS,
            "temperature": 0,
            "max_tokens": self._reply_tokens,
        }
        response = self._server.http.post("/v1/chat/completions", json=body)
        if response.is_error:
            raise ServerError(f"HTTP {response.status_code}: {response.text[:300]}")
        return response.json()["usage"]


def _common_length(first: list[int], second: list[int]) -> int:
    for position, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return position
    return min(len(first), len(second))
