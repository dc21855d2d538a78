"""Makes up conversations from the seeds, as a series of requests for the model to continue."""

import random
import re
from collections.abc import Generator
from typing import Any, NamedTuple

from benchmarks.eagle import seeds

MOST_TOKENS = 768  # in one conversation
_USER_TOKENS = 48
_REPLY_TOKENS = 224
_USER_TEMPERATURE = 1.0
# The head will guess greedy text, but a little noise makes the text more varied.
_REPLY_TEMPERATURES = (0.0, 0.3, 0.5, 0.7)
_SYSTEM_PROMPT_SHARE = 0.12
_FOLLOW_UP_SHARE = 0.3
_WORDS = 12000  # how many of the vocabulary's first words may be topics
_PASSAGE_CHARACTERS = 600
_MARK = "\0"  # stands for a message's text, to find what the template puts around it


class Turn(NamedTuple):
    """Tokens to add to a conversation, and how the model is to go on from them."""

    tokens: list[int]
    limit: int
    temperature: float


# Yields turns, and is sent what the model wrote in each, without the token that ended it.
Conversation = Generator[Turn, list[int], None]


class Author:
    """Owns the random choices, and the earlier replies that later prompts quote."""

    def __init__(self, tokenizer: Any, seed: int) -> None:
        self._tokenizer = tokenizer
        self._random = random.Random(seed)
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        words = [piece.strip() for piece in pieces if re.fullmatch(r" [A-Za-z]{5,}", piece)]
        self._fillers: dict[str, Any] = {
            "topic": seeds.TOPICS,
            "job": seeds.JOBS,
            "language": seeds.LANGUAGES,
            "word": words[:_WORDS],
            "passage": [],
            "code": [],
        }

    def conversation(self) -> Conversation:
        """Return a conversation of one or two exchanges."""
        messages = []
        if self._random.random() < _SYSTEM_PROMPT_SHARE:
            messages.append({"role": "system", "content": self._draw(seeds.SYSTEM_PROMPTS)})
        before_user, before_reply, before_follow_up = self._frames(messages)
        (requests,) = self._random.choices(list(seeds.REQUESTS), list(seeds.REQUESTS.values()))
        reply = yield from self._exchange(before_user, self._draw(requests), before_reply)
        self._keep_for_quoting(self._tokenizer.decode(reply))
        if len(reply) < _REPLY_TOKENS and self._random.random() < _FOLLOW_UP_SHARE:
            yield from self._exchange(before_follow_up, self._draw(seeds.FOLLOW_UPS), before_reply)

    def _exchange(
        self, before_user: str, request: str, before_reply: str
    ) -> Generator[Turn, list[int], list[int]]:
        text = before_user + request
        if text.endswith("..."):
            yield Turn(self._encode(text.removesuffix("...")), _USER_TOKENS, _USER_TEMPERATURE)
            text = ""
        temperature = self._random.choice(_REPLY_TEMPERATURES)
        return (yield Turn(self._encode(text + before_reply), _REPLY_TOKENS, temperature))

    def _frames(self, messages: list[dict[str, str]]) -> list[str]:
        """Return the template's text before a user's message, a reply, and the next message."""
        marked = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]
        text = self._tokenizer.apply_chat_template(messages + marked, tokenize=False)
        return list(text.split(_MARK)[:3])

    def _draw(self, choices: tuple[str, ...]) -> str:
        """Return a seed with its blanks filled. One that quotes must wait for a reply to quote."""
        empty = [f"{{{name}}}" for name, fillers in self._fillers.items() if not fillers]
        usable = [seed for seed in choices if not any(blank in seed for blank in empty)]
        seed = self._random.choice(usable).replace("\\n", "\n")
        return re.sub(r"{(\w+)}", lambda blank: self._random.choice(self._fillers[blank[1]]), seed)

    def _keep_for_quoting(self, reply: str) -> None:
        if code := re.search(r"```.*?```", reply, re.DOTALL):
            self._fillers["code"].append(code[0])
        elif sentences := re.match(r".{150,}\.", reply[:_PASSAGE_CHARACTERS], re.DOTALL):
            self._fillers["passage"].append(sentences[0])

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
