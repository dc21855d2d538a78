"""Writes the messages of made-up agent sessions.

The assistant's turns are scripted too, so every server gets the same prompts whatever it replies.
"""

import random
from typing import Any

Message = dict[str, Any]
Messages = list[Message]

TOOLS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "description": "Read one file.",
            "parameters": {
                "type": "object",
                "properties": {"path": {"type": "string"}},
                "required": ["path"],
            },
        },
    }
]
_VOCABULARY = """
file test value return error line module cache read write index class path result check
build state token request name list open close size count first last next change call
"""
_WORDS = _VOCABULARY.split()


class Script:
    """Owns the seeded source of all text. `scale` multiplies the length of every message."""

    def __init__(self, seed: int = 0, scale: float = 1.0) -> None:
        self._random = random.Random(seed)
        self._scale = scale

    def opening(self, system_words: int = 800) -> Messages:
        """Return a new system prompt and the user's first message."""
        return [{"role": "system", "content": self._text(system_words)}, self.user()]

    def user(self) -> Message:
        return {"role": "user", "content": self._text(40)}

    def answer(self) -> Message:
        return {"role": "assistant", "content": self._text(30), "reasoning_content": self._text(25)}

    def tool_step(self) -> Messages:
        """Return the assistant's call of a tool, and the tool's result."""
        call_id = f"call_{self._random.randrange(10**9)}"
        function = {"name": "read_file", "arguments": {"path": self._random.choice(_WORDS)}}
        call = {
            "role": "assistant",
            "content": "",
            "reasoning_content": self._text(25),
            "tool_calls": [{"id": call_id, "type": "function", "function": function}],
        }
        return [call, {"role": "tool", "tool_call_id": call_id, "content": self._text(100)}]

    def _text(self, words: int) -> str:
        count = int(words * self._scale * self._random.uniform(0.8, 1.2))
        return " ".join(self._random.choices(_WORDS, k=count))
