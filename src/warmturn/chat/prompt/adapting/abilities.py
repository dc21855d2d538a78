"""Finds out with probes which histories a template accepts, and shows all of.

A history's *shape* has a letter for each message:

    S  system            U  user              C  a call             T  the result of a call
    D  developer         A  assistant's text  P  parallel calls     O  a result that has no call
    X  text and a call   Y  reasoning, text and a call
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Literal

from warmturn.chat import probes
from warmturn.chat.conversation import Message, Role, ToolCall

IdForm = Literal["any", "nine characters", "name and number"]

_ROLES: dict[str, Role] = {"S": "system", "D": "developer", "U": "user", "A": "assistant"}
_PROBE_TEXT = re.compile(r"Probe\d+x")
_FUNCTIONS = ("probe", "second")
_RESULT_NAME = "ProbeName"


class Abilities:
    """Owns the answers that one template has given. Each probe is run when it is first needed.

    Some templates behave differently when there are tools, so there is one of these for each case.
    """

    def __init__(self, render: Callable[[Sequence[Message]], str]) -> None:
        """`render` returns an empty text for messages that the template refuses."""
        self._render = render
        self.shows = cache(self._shows)
        self.accepts_blank = cache(self._accepts_blank)

    def _shows(self, shape: str) -> bool:
        """Return whether the template accepts a history of this shape, and leaves nothing out."""
        return self._shows_all(_history(shape))

    def _accepts_blank(self, role: Role, content: str) -> bool:
        """Return whether a message may have this content, which is empty or a space."""
        shape = "SUCTAU" if self.shows("SUCTAU") else "SUAU" if self.shows("SUAU") else "UAU"
        messages = [
            probes.with_text(message, content) if message.role == role else message
            for message in _history(shape)
        ]
        return bool(self._render(messages)) or not self.shows(shape)

    @cached_property
    def renders_calls(self) -> bool:
        return self.shows("UCT") or self.shows("UC")

    @cached_property
    def id_form(self) -> IdForm:
        messages = _history("UCT")
        after_user = self._render(messages).partition(messages[0].parts[0])[2]
        if _FUNCTIONS[0] not in after_user and str(messages[2].tool_call_id) in after_user:
            return "name and number"  # the id is the only place for the function's name
        if self.shows("UCT") and not self._shows_all(_round_with_id("call_" + "0" * 24)):
            return "nine characters"
        return "any"

    @cached_property
    def needs_ids(self) -> bool:
        *earlier, result = _round_with_id(None)
        if not self.needs_result_names:
            result = replace(result, name=None)
        is_shown_without = self._shows_all([*earlier, result])
        return self.id_form != "any" or self.needs_unique_ids or not is_shown_without

    @cached_property
    def needs_unique_ids(self) -> bool:
        shape = "UPTTCT" if self.shows("UPTT") else "UCTCT"
        *earlier, message, result = _history(shape)
        used = earlier[-1].tool_call_id
        message = replace(message, tool_calls=(replace(message.tool_calls[0], id=used),))
        repeated = [*earlier, message, replace(result, tool_call_id=used)]
        return self.shows(shape) and not self._shows_all(repeated)

    @cached_property
    def needs_result_names(self) -> bool:
        """Whether a result that lacks its function's name is refused, or gets a wrong one."""
        *earlier, result = _history("UCT")
        named = self._render([*earlier, result])
        unnamed = self._render([*earlier, replace(result, name=None)])
        if not unnamed:
            return True
        marked = self._render([*earlier, replace(result, name=_RESULT_NAME)])
        wrong = [marked.replace(_RESULT_NAME, name) for name in ("", "unknown", "None")]
        return named != unnamed and unnamed in wrong

    @cached_property
    def pairs_by_position(self) -> bool:
        """Whether the template names each result after the call in the same position."""
        user, calls, first, second = _history("UPTT")
        unnamed = [replace(result, name=None) for result in (second, first)]
        text = self._render([user, calls, *unnamed])
        _, _, after_calls = text.partition(_argument_text(calls.tool_calls[1]))
        header, found, _ = after_calls.partition(second.parts[0])
        return bool(found) and _FUNCTIONS[0] in header and first.parts[0] not in header

    @cached_property
    def shows_string_arguments(self) -> bool:
        user, message, result = _history("UCT")
        for arguments in ('{"key": "Probe9x', '["Probe9x"]'):
            call = replace(message.tool_calls[0], arguments=arguments)
            if not self._shows_all([user, replace(message, tool_calls=(call,)), result]):
                return False
        return True

    @cached_property
    def shows_reasoning_of_text_before_call(self) -> bool:
        user, answer, *tool_round = _history("UACT")
        answer = replace(answer, reasoning=probes.THOUGHT)
        return probes.THOUGHT in self._render([user, answer, *tool_round])

    def _shows_all(self, messages: list[Message]) -> bool:
        wanted = set()
        for message in messages:
            wanted.update(_PROBE_TEXT.findall(message.parts[0]))
            wanted.update(_argument_text(call) for call in message.tool_calls)
        return wanted <= set(_PROBE_TEXT.findall(self._render(messages)))


def _history(shape: str) -> list[Message]:
    """Return messages of this shape. Each content and each call has a text of its own."""
    messages = []
    unanswered: list[ToolCall] = []
    for index, letter in enumerate(shape):
        text = f"Probe{index}x"
        if letter in _ROLES:
            messages.append(Message(_ROLES[letter], (text,)))
        elif letter == "O":
            messages.append(Message("tool", (text,), tool_call_id="orphan123"))
        elif letter == "T":
            call = unanswered.pop(0)
            messages.append(Message("tool", (text,), tool_call_id=call.id, name=call.name))
        else:
            names = _FUNCTIONS if letter == "P" else _FUNCTIONS[:1]
            unanswered = [
                ToolCall(name, {"key": f"Probe{index}0{number}x"}, f"call{index:04}{number}")
                for number, name in enumerate(names)
            ]
            content = text if letter in "XY" else ""
            reasoning = probes.THOUGHT if letter == "Y" else None
            messages.append(Message("assistant", (content,), reasoning, tuple(unanswered)))
    return messages


def _round_with_id(call_id: str | None) -> list[Message]:
    user, message, result = _history("UCT")
    call = replace(message.tool_calls[0], id=call_id)
    return [user, replace(message, tool_calls=(call,)), replace(result, tool_call_id=call_id)]


def _argument_text(call: ToolCall) -> str:
    text: str = _PROBE_TEXT.findall(str(call.arguments))[0]
    return text
