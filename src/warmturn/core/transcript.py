"""Which messages a prompt renders, and where. It explains misses, and never decides a hit."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Why a prompt differs from an earlier one: a message's index, the tools, or the template, which
# stands for whatever renders the same messages differently.
Culprit = int | Literal["tools", "template"]

# A row for each message. Every request that the cache remembers keeps these, so they are packed.
MESSAGE = np.dtype(
    [
        # The tokens of its content. An assistant's message reaches from the content before it.
        ("start", np.int32),
        ("end", np.int32),
        ("text_start", np.int32),  # past an assistant's header and reasoning
        ("from_assistant", np.bool_),
        ("digest", np.uint64),  # of all its fields but the reasoning
        # These two are as in `Reply`.
        ("words", np.uint64),
        ("reasoning", np.uint64),
        ("shows_reasoning", np.bool_),  # the template would render any that it had
    ]
)


class Reply(NamedTuple):
    """Digests that ignore the white space which the APIs do not all carry back as it was."""

    words: int  # of the text and the calls
    reasoning: int


@dataclass(frozen=True, eq=False)
class Transcript:
    messages: NDArray[np.void]
    opening: int  # the index of the first message after the system prompt and any greeting
    rewrites_replies: bool  # the template renders an old reply unlike it was asked for and written
    tools: int  # their digest, or 0 if the template shows none
    # The replies that this prompt has had. Only the engine's thread uses the list.
    replies: list[Reply] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.messages)

    def start(self, index: int) -> int:
        return int(self.messages["start"][index])

    def end(self, index: int) -> int:
        return int(self.messages["end"][index])

    def text_start(self, index: int) -> int:
        return int(self.messages["text_start"][index])

    def echoes(self, earlier: "Transcript") -> bool:
        """Whether it has, after the messages of `earlier`, one of the replies that those had."""
        if len(self) <= len(earlier):
            return False
        words = self.messages["words"][len(earlier)]
        return any(reply.words == words for reply in earlier.replies)

    def answers(self) -> list[int]:
        """The indices of the assistant's messages."""
        indices: list[int] = np.flatnonzero(self.messages["from_assistant"]).tolist()
        return indices
