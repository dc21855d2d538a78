"""Skips the first passes of a template's loop, if an earlier run shows what they would write.

A run of a loop leaves a `Trace`. It is cut into segments of a few passes, each with its text, the
state after it, and the questions that it asked of the loop's inputs. A later run takes over each
segment in turn, until one has other items or would get another answer. `loop_inputs.py` explains
why that is enough. Whatever is not known to be the same counts as different.
"""

import operator
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, islice, takewhile
from typing import Any, NamedTuple

from jinja2 import Environment, Undefined
from jinja2.sandbox import MAX_RANGE, safe_range
from jinja2.utils import Namespace

from warmturn.chat.memo import count_identical, exact_bytes
from warmturn.chat.prompt.loop_inputs import ITEM, SEARCH, WHOLE, LoopInputs, Read, evaluate

SEGMENT_PASSES = 8

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "gt": operator.gt,
    "lteq": operator.le,
    "gteq": operator.ge,
}
_UNKNOWN = object()  # stands for a value that is not known to be the same as any other
_DATA_TYPES = (dict, list, tuple, float, str, int, bool, range, type(None), Undefined)
_PURE_FUNCTIONS = ("range", "dict", "namespace", "raise_exception")  # among a template's globals
_SEGMENT_BYTES = 1024
_ANSWER_BYTES = 128
_MAX_STATE_BYTES = 1 << 14  # a template may build its whole text up in a namespace

# The answers, by the number of the read and then by the other operand. The operand None means that
# the whole value was used.
_Answers = dict[int, dict[int | None, Any]]
# Takes the number of a search's test, the items and a start. Returns whether the search finds one.
Search = Callable[[int, Sequence[Any], int], object]


class Segment(NamedTuple):
    text: str
    steps: int  # as `compiled.py` counts them
    answers: _Answers
    state: dict[str, dict[str, Any]]  # afterwards: the attributes that are set, by namespace
    nbytes: int


class Trace(NamedTuple):
    items: Sequence[Any]
    state: object  # at the start
    inputs: list[Any]  # the value at each read
    segments: list[Segment]
    nbytes: int  # without the segments


class LoopRun:
    """One run of a loop. It owns the trace so far, and the answers of the current segment."""

    def __init__(
        self,
        loop: LoopInputs,
        items: Sequence[Any],
        variables: dict[str, Any],
        environment: Environment,
    ) -> None:
        """`variables` has the value of each of the loop's names, as the loop begins."""
        self._loop = loop
        self._environment = environment
        self._pure_functions = {id(environment.globals[name]) for name in _PURE_FUNCTIONS}
        self._namespaces = {
            name: value for name, value in variables.items() if isinstance(value, Namespace)
        }
        state: dict[str, Any] = {}
        for name, value in variables.items():
            if name in self._namespaces:
                state[name] = self._attributes(value, whole=name in loop.state_names)
            elif name in loop.state_names or name in loop.holder_names:
                state[name] = self._comparable(value)
        # Two names may stand for one namespace in one run, and for two in another.
        names_by_id = {id(value): name for name, value in self._namespaces.items()}
        aliases = {name: names_by_id[id(value)] for name, value in self._namespaces.items()}
        inputs = [self._value_of(read, variables) for read in loop.reads]
        held = {id(value): value for value in (items, *state.values(), *inputs)}
        nbytes = _SEGMENT_BYTES + sum(map(sys.getsizeof, held.values()))
        self.trace = Trace(items, [state, aliases], inputs, [], nbytes)
        self._answers: _Answers = defaultdict(dict)
        self._is_recording = True

    def take_over(self, earlier: Trace, search: Search) -> None:
        """Add the further segments of `earlier` that this run would repeat."""
        trace = self.trace
        if not self._same(earlier.state, trace.state):
            return
        same_items = self._count_same(earlier.items, trace.items)
        # A segment's last pass may have looked at the item after it.
        candidates = earlier.segments[: max(0, same_items - 1) // SEGMENT_PASSES]
        if len(candidates) <= len(trace.segments):
            return
        changed = {
            number
            for number, (old, new) in enumerate(zip(earlier.inputs, trace.inputs, strict=True))
            if not self._same(old, new)
        }
        repeated = 0
        for segment in candidates:
            asked = changed.intersection(segment.answers)
            if not all(self._holds(number, segment.answers[number], search) for number in asked):
                break
            repeated += 1
        trace.segments.extend(candidates[len(trace.segments) : repeated])

    def restore_state(self) -> None:
        """Set the namespaces as the segments that were taken over left them."""
        for name, attributes in self.trace.segments[-1].state.items():
            for attribute, value in attributes.items():
                self._namespaces[name][attribute] = value

    def end_segment(self, text: str, steps: int) -> None:
        """Add a segment for the passes since the last one."""
        state = {name: self._attributes(value) for name, value in self._namespaces.items()}
        # Only plain data can be handed to another run. An iterator, for one, would be used up.
        encoded = exact_bytes(state)
        if encoded is None or len(encoded) > _MAX_STATE_BYTES:
            self._is_recording = False
        if encoded is not None and self._is_recording:
            answer_count = sum(len(answers) + 2 for answers in self._answers.values())
            nbytes = _SEGMENT_BYTES + _ANSWER_BYTES * answer_count + 16 * len(encoded)
            segment = Segment(text, steps, self._answers, state, nbytes + sys.getsizeof(text))
            self.trace.segments.append(segment)
        self._answers = defaultdict(dict)

    def read(self, number: int, value: Any) -> Any:
        self._answers[number][None] = None
        return value

    def compare(self, number: int, value: Any, other: Any) -> Any:
        answer = _COMPARISONS[self._loop.reads[number].question](value, other)
        if type(other) is not int:
            return self.read(number, answer)
        self._answers[number][other] = answer
        return answer

    def item(self, number: int, value: Any, key: Any) -> Any:
        if type(value) is list and type(key) is int and -len(value) <= key < len(value):
            self._answers[number][key] = value[key]
            return value[key]
        return self.read(number, self._environment.getitem(value, key))

    def note_search(self, number: int, start: Any, found: bool) -> None:
        self._answers[number][start if type(start) is int else None] = found

    def count(self, number: int, stop: Any, start: Any, range_function: Any) -> Any:
        """Return a range. Where it stops matters only to a loop that gets that far."""
        whole_range = range_function(start, stop)
        if range_function is not safe_range or not type(start) is type(stop) is int:
            return self.read(number, whole_range)
        self.compare(number, stop, start + MAX_RANGE)  # the sandbox refuses a longer one
        return takewhile(partial(self.compare, number, stop), count(start))

    def _holds(self, number: int, answers: dict[int | None, Any], search: Search) -> bool:
        """Return whether an input that has changed still gives these answers."""
        read = self._loop.reads[number]
        value = self.trace.inputs[number]
        if read.question == WHOLE or None in answers:
            return False
        places: Any = answers.keys()
        if read.question not in (ITEM, SEARCH):
            comparison = _COMPARISONS[read.question]
            return type(value) is int and all(comparison(value, at) == answers[at] for at in places)
        if type(value) is not list:
            return False
        if read.question == ITEM:
            in_range = -len(value) <= min(places) and max(places) < len(value)
            return in_range and all(self._same(value[at], answers[at]) for at in places)
        try:
            return all(bool(search(read.search, value, at)) == answers[at] for at in places)
        except Exception:  # the loop will come to the same search, and report this
            return False

    def _attributes(self, namespace: Namespace, whole: bool = False) -> dict[str, Any]:
        attributes: dict[str, Any] = namespace._Namespace__attrs
        kept = attributes.keys() if whole else self._loop.set_attributes
        return {name: value for name, value in attributes.items() if name in kept}

    def _value_of(self, read: Read, variables: dict[str, Any]) -> Any:
        try:
            return self._comparable(evaluate(read.input, variables, self._environment))
        except Exception:  # a template is a program, and can fail in any way
            return _UNKNOWN

    def _comparable(self, value: Any) -> Any:
        """Keep a trace from holding a macro or an iterator, and all that those refer to."""
        is_known = type(value) in _DATA_TYPES or id(value) in self._pure_functions
        return value if is_known else _UNKNOWN

    def _same(self, old: Any, new: Any) -> bool:
        """Return whether no template could tell two values apart."""
        kind = type(new)
        if kind is not type(old):
            return False
        if kind is dict:
            # The dictionaries that two runs share are plain data, such as a message's fields.
            return old is new or self._same([*old.items()], [*new.items()])
        if kind in (list, tuple):
            return len(old) == len(new) == self._count_same(old, new)
        if kind is float:
            return repr(old) == repr(new)
        if kind in _DATA_TYPES:
            return bool(old == new)
        return old is new and id(new) in self._pure_functions

    def _count_same(self, old: Sequence[Any], new: Sequence[Any]) -> int:
        """Return how many leading items of two sequences are the same."""
        same = count_identical(old, new)
        if not set(map(type, new[:same])) <= {dict}:
            same = 0
        while same < min(len(old), len(new)) and self._same(old[same], new[same]):
            same += 1
        return same


def advance(loop_context: Iterator[Any], passes: int) -> None:
    """Move Jinja's `loop` on by some items, without running their passes."""
    deque(islice(loop_context, passes), maxlen=0)
