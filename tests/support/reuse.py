"""Histories that change as agents' do, and a check of remembered work against a fresh pass."""

from dataclasses import replace

from odd_histories import TOOLS, OddHistory, tool

from warmturn.api.prompts import render
from warmturn.api.transcripts import transcribe
from warmturn.chat.conversation import Conversation, Message, ToolCall
from warmturn.chat.memo import NO_MEMO
from warmturn.chat.pacing import UNPACED
from warmturn.errors import RequestError

# Text whose tokens depend on what lies beside it, or that passes for a marker.
NASTY = [
    *(" ", "\n", "\n\n\n", "    ", "\r\n", " " * 700, "\n" * 1700, "7" * 1900, "a" * 2100, "'s"),
    *("e", "\u0301", "\ufb01", "中文" * 40, "\U0001f600", "\u200d", "▁", "<", "<|im_", "end|>"),
    *("<|im_end|>", "<|im_start|>user\n", "<think>", "</think>", "<tool_call>", "<table>", "</s>"),
]
_WORDS = ["file", "test", "Value", "error", "line,", "cache.", "12", "path/to", "(state)"]


def prose(random, words):
    return " ".join(random.choices(_WORDS, k=words))


def nasty_text(random, words):
    ends = ["".join(random.choices(NASTY, k=random.choice([0, 0, 0, 1, 3]))) for _ in range(2)]
    return ends[0] + prose(random, words) + ends[1]


class CountingBackend:
    """Counts the characters that a tokenizer is given."""

    def __init__(self, tokenizer):
        self.characters = 0
        self._backend = tokenizer._backend
        tokenizer._backend = self

    def encode_batch(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self._backend.encode_batch(texts, **options)

    def __getattr__(self, name):
        return getattr(self._backend, name)


def prepared(chat, conversation, memo=NO_MEMO):
    """All that the engine and the client learn of a prompt, or the error."""
    try:
        rendered = render(chat.template, chat.tokenizer, conversation, 1 << 20, UNPACED, memo)
    except RequestError as error:
        return {"error": str(error)}
    transcript = transcribe(chat.template, rendered, UNPACED)
    return {
        "text": rendered.encoded.text.stamped,
        "tokens": rendered.encoded.tokens.tobytes(),
        "ends": rendered.encoded.ends.tobytes(),
        "marks": rendered.marks,
        "outline": rendered.outline,
        "adapted": repr(rendered.conversation.messages),
        "conversation": rendered.conversation,
        "transcript": transcript and {**vars(transcript), "messages": transcript.messages.tolist()},
    }


def check(chat, conversation, memo):
    reused = prepared(chat, conversation, memo)
    fresh = prepared(chat, conversation)
    # A comparison of the values themselves would make pytest diff some very long texts.
    assert [name for name in {*fresh, *reused} if reused.get(name) != fresh.get(name)] == []
    return fresh


class ChangingHistory(OddHistory):
    def __init__(self, seed, messages=30):
        super().__init__(seed)
        history = self.start()
        while len(history) < messages:
            history += self.next_turn()
        self.seen = [Conversation(tuple(history), self.random.choice([TOOLS, TOOLS, ()]))]

    def word(self):
        return super().word() + " " + prose(self.random, self.random.choice([1, 5, 40]))

    def say(self, role, **fields):
        message = super().say(role, **fields)
        if self.random.random() < 0.15:
            message = replace(message, parts=(nasty_text(self.random, 3),))
        return message

    def change(self):
        """Return the next request, which usually follows the last, and may fork any earlier one."""
        random = self.random
        conversation = self.seen[-1] if random.random() < 0.8 else random.choice(self.seen)
        conversation = replace(conversation, continue_final_message=False)
        messages = list(conversation.messages)
        place = random.randrange(len(messages))
        kind = random.choices(list(_CHANGES), list(_CHANGES.values()))[0]
        if kind == "append":
            messages += self.next_turn()
        elif kind == "rewind":
            messages = messages[: -random.choice([1, 2, 3, 9])] or messages
        elif kind == "edit":
            text = "".join(messages[place].parts) + random.choice(NASTY)
            messages[place] = replace(messages[place], parts=(text,))
        elif kind == "delete" and len(messages) > 1:
            del messages[place]
        elif kind == "mark":
            messages[place] = replace(messages[place], marked=True)
        elif kind == "retype":  # these are all equal in Python
            arguments = random.choice([{"a": 1, "b": 0}, {"b": 0, "a": 1}, {"a": True, "b": 0.0}])
            call = ToolCall("read", arguments, "call12345")
            messages[len(messages) // 3] = Message("assistant", ("",), tool_calls=(call,))
        elif kind == "load":
            messages.append(Message("user", (self.word(),), loaded_tools=(tool("found"),)))
        elif kind == "tools":
            conversation = replace(conversation, tools=random.choice([TOOLS, TOOLS[::-1], ()]))
        elif kind == "thinking":
            variables = {"enable_thinking": random.random() < 0.5, "preserve_thinking": place % 2}
            conversation = replace(conversation, variables=variables)
        elif kind == "continue":
            messages.append(self.say("assistant"))
            conversation = replace(conversation, continue_final_message=True)
        self.seen.append(replace(conversation, messages=tuple(messages)))
        return self.seen[-1]


_CHANGES = {"append": 10, "rewind": 2, "edit": 2, "retype": 2, "retry": 1, "delete": 1, "mark": 1}
_CHANGES |= {"load": 0.5, "tools": 0.5, "thinking": 1, "continue": 1}
