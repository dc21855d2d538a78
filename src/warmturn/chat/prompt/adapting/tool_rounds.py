"""Adapts tool rounds. A *round* is an assistant's message with calls, and the results after it."""

import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from warmturn.chat.conversation import SYSTEM_ROLES, Message, ToolCall
from warmturn.chat.pacing import Pacer
from warmturn.chat.prompt.adapting import notes
from warmturn.chat.prompt.adapting.abilities import Abilities
from warmturn.chat.prompt.adapting.written_calls import CallWriter

_NO_RESULT = "(no result)"
_ID_LENGTH = 9
_SHORT_ID = re.compile(rf"[A-Za-z0-9]{{{_ID_LENGTH}}}")


class Turn(NamedTuple):
    letter: str  # as in the shapes of `abilities.py`
    message: Message


_LETTERS = {"system": "S", "developer": "D", "user": "U", "assistant": "A", "tool": "O"}


class RoundAdapter:
    """Adapts the rounds of one conversation. It owns the count of its calls, and their ids."""

    def __init__(
        self, abilities: Abilities, writer: CallWriter, noted: set[str], pacer: Pacer
    ) -> None:
        self._abilities = abilities
        self._writer = writer
        self._noted = noted
        self._pacer = pacer
        self._call_count = 0
        self._used_ids: set[str | None] = set()

    def copy(self, noted: set[str], pacer: Pacer) -> "RoundAdapter":
        other = RoundAdapter(self._abilities, self._writer, noted, pacer)
        other._call_count = self._call_count
        other._used_ids = self._used_ids.copy()
        return other

    @property
    def nbytes(self) -> int:
        return sys.getsizeof(self._used_ids)

    def adapt(self, messages: Sequence[Message], ends_open: bool) -> Iterator[Turn]:
        """Yield the next messages, with each round in a form that the template takes.

        With `ends_open`, calls in the last message are not given results.
        """
        index = 0
        while index < len(messages):
            self._pacer.pause()
            message = messages[index]
            end = index + 1
            if message.tool_calls:
                while end < len(messages) and messages[end].role in ("tool", *SYSTEM_ROLES):
                    end += 1
                is_open = ends_open and index == len(messages) - 1
                yield from self._round(message, messages[index + 1 : end], is_open)
            else:
                yield self._outside_round(message)
            index = end

    def _outside_round(self, message: Message) -> Turn:
        if message.role == "tool" and self._abilities.renders_calls:
            message = replace(message, tool_call_id=self._usable_id(message.tool_call_id))
        return Turn(_LETTERS[message.role], message)

    def _round(
        self, message: Message, following: Sequence[Message], is_open: bool
    ) -> Iterator[Turn]:
        abilities = self._abilities
        results = [each for each in following if each.role == "tool"]
        # Nothing may come between a call and its results.
        system_messages = [each for each in following if each.role != "tool"]
        answered = _pair(message.tool_calls, results)
        if not abilities.renders_calls:
            self._noted.add(notes.CALLS_AS_TEXT)
            written = self._writer.write(replace(message, tool_calls=()), message.tool_calls)
            yield Turn("A", written)
            yield from map(self._outside_round, [*results, *system_messages])
            return

        earlier = "UCT" if self._call_count else "U"
        if message.parts[0] and not abilities.shows(
            earlier + ("YT" if message.reasoning else "XT")
        ):
            text, message = self._split_text(message)
            if text.parts[0].strip():
                self._noted.add(notes.TEXT_SEPARATED)
                yield Turn("A", text)
        calls = [self._adapt_call(call) for call in message.tool_calls]
        # The results, by the number of the call that each answers, in the order they were sent.
        by_call = {
            number: self._adapt_result(results[place], calls[number])
            for place, number in sorted(answered.items())
        }
        lacks_results = len(by_call) < len(calls) and not is_open
        if lacks_results and (system_messages or self._needs_every_result(calls)):
            self._noted.add(notes.RESULT_ADDED)
            for number, call in enumerate(calls):
                if number not in by_call:
                    placeholder = Message("tool", (_NO_RESULT,), tool_call_id=call.id)
                    by_call[number] = self._adapt_result(placeholder, call)
            by_call = dict(sorted(by_call.items()))
        yield from self._calls_and_results(message, calls, by_call)
        orphans = [result for place, result in enumerate(results) if place not in answered]
        yield from map(self._outside_round, [*orphans, *system_messages])

    def _calls_and_results(
        self, message: Message, calls: list[ToolCall], by_call: dict[int, Message]
    ) -> Iterator[Turn]:
        if len(calls) > 1 and not self._abilities.shows("UPTT"):
            self._noted.add(notes.CALLS_SEPARATED)
            for number, call in enumerate(calls):
                self._pacer.pause()
                yield Turn("C", replace(message, tool_calls=(call,)))
                if number in by_call:
                    yield Turn("T", by_call[number])
                message = Message("assistant", ("",))
            return
        order = list(by_call)
        if order != sorted(order) and self._abilities.pairs_by_position:
            self._noted.add(notes.RESULTS_SORTED)
            order.sort()
        if any(new is not old for new, old in zip(calls, message.tool_calls, strict=True)):
            message = replace(message, tool_calls=tuple(calls))
        yield Turn("C", message)
        for number in order:
            yield Turn("T", by_call[number])

    def _needs_every_result(self, calls: Sequence[ToolCall]) -> bool:
        abilities = self._abilities
        if not abilities.shows("UCT"):
            return False
        is_parallel = len(calls) > 1 and abilities.shows("UPTT")
        shape = "UPTAU" if is_parallel else "UCAU"
        return abilities.pairs_by_position or not abilities.shows(shape)

    def _split_text(self, message: Message) -> tuple[Message, Message]:
        """Return a message with the text, and one with the calls. One of them has the reasoning."""
        text = replace(message, tool_calls=())
        calls = replace(message, parts=("",), sampled_in_content=(), spans=(), loaded_tools=())
        if not message.parts[0].strip():
            return text, replace(calls, loaded_tools=message.loaded_tools)
        if self._abilities.shows_reasoning_of_text_before_call:
            return text, replace(calls, reasoning=None, sampled_in_reasoning=())
        return replace(text, reasoning=None, sampled_in_reasoning=()), calls

    def _adapt_call(self, call: ToolCall) -> ToolCall:
        self._pacer.pause()
        if isinstance(call.arguments, str) and not self._abilities.shows_string_arguments:
            self._noted.add(notes.ARGUMENTS_WRAPPED)
            call = replace(call, arguments={"arguments": call.arguments})
        if self._abilities.id_form == "name and number":
            call_id: str | None = f"functions.{call.name}:{self._call_count}"
        else:
            call_id = self._usable_id(call.id)
        self._call_count += 1
        if call_id == call.id:
            return call
        self._noted.add(notes.IDS_REPLACED)
        return replace(call, id=call_id)

    def _usable_id(self, given: str | None) -> str | None:
        """Return an id that the template takes, which is `given` if possible."""
        abilities = self._abilities
        is_repeated = given in self._used_ids and abilities.needs_unique_ids
        if is_repeated or (not given and abilities.needs_ids):
            given = _short_id(f"number {len(self._used_ids)}")
        elif given and abilities.id_form == "nine characters":
            given = _short_id(given)
        self._used_ids.add(given)
        return given

    def _adapt_result(self, result: Message, call: ToolCall) -> Message:
        abilities = self._abilities
        if result.tool_call_id != call.id and (abilities.needs_ids or not abilities.shows("UCO")):
            result = replace(result, tool_call_id=call.id)
        if not result.name and abilities.needs_result_names:
            result = replace(result, name=call.name)
        return result


def _pair(calls: Sequence[ToolCall], results: Sequence[Message]) -> dict[int, int]:
    """Return the number of the call that each result answers, by the result's own number.

    Ids decide. Where a call or a result has none, they are paired in order.
    """
    by_id: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for number, call in enumerate(calls):
        by_id[call.id or None].append(number)
    answered = {}
    for place, result in enumerate(results):
        if result.tool_call_id and (waiting := by_id[result.tool_call_id] or by_id[None]):
            answered[place] = waiting.popleft()
    unanswered = sorted(number for waiting in by_id.values() for number in waiting)
    without_id = [place for place, result in enumerate(results) if not result.tool_call_id]
    answered.update(zip(without_id, unanswered, strict=False))
    return answered


def _short_id(call_id: str) -> str:
    """Return an id of nine letters and digits, which is always the same for the same `call_id`."""
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return xxh3_64_hexdigest(call_id.encode())[:_ID_LENGTH]
