"""One rendering of a compiled template, and the methods that the template calls on it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from warmturn.chat.memo import count_identical
from warmturn.chat.prompt.loop_inputs import LoopInputs
from warmturn.chat.prompt.resuming import SEGMENT_PASSES, LoopRun, Trace, advance

# It is called with the count of steps and the pieces of text so far, and stops a run by raising.
# After a loop has been resumed, the pieces are only those written since.
Watch = Callable[[int, Sequence[str]], None]
Traces = dict[int, Trace]  # by the number of the loop

RUN_VARIABLE = "warmturn_run"  # through this, a template reaches its `Run`
_STEPS_BETWEEN_WATCHES = 32


class Run:
    """Owns the state of one rendering: its text, its count of steps and its searches' results."""

    def __init__(self, search_tests: Sequence[jinja2.Template], watch: Watch) -> None:
        self._search_tests = search_tests
        self._watch = watch
        self._pieces: list[str] = []
        self._earlier_pieces: list[str] = []  # those that the watch is no longer shown
        self._steps = 0
        self._search_steps = 0  # how many of the steps tested an item for a search
        # For each search: the items that it was last given, and the index of their last match.
        self._last_matches: dict[int, tuple[Sequence[Any], int | None]] = {}

    def text(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        """Run the template. This may be called only once."""
        for piece in template.generate({**variables, RUN_VARIABLE: self}):
            self._pieces.append(piece)
        return "".join([*self._earlier_pieces, *self._pieces])

    def step(self) -> bool:
        """Count one step. The result is always true, so that a loop's filter can include this."""
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_WATCHES == 0:
            self._watch(self._steps, self._pieces)
        return True

    def last_match(self, search: int, items: Sequence[Any], start: int) -> list[Any]:
        """Return a list of the last item in `items[start:]` that passes a search's test, if any.

        The items are tested only once, however many times the template searches them.
        """
        if search not in self._last_matches or self._last_matches[search][0] is not items:
            self._last_matches[search] = (items, self._find_last_match(search, items))
        _, index = self._last_matches[search]
        if index is not None and index in range(len(items))[start:]:
            return [items[index]]
        return []

    def _find_last_match(self, search: int, items: Sequence[Any]) -> int | None:
        last = None
        for index, verdict in enumerate(self._search_tests[search].generate(items=items)):
            self._search_steps += 1
            self.step()
            if verdict == "1":
                last = index
        return last


class ResumingRun(Run):
    """A rendering whose outermost loops go on from `earlier` ones. It owns their new `traces`."""

    def __init__(
        self,
        search_tests: Sequence[jinja2.Template],
        watch: Watch,
        loops: Sequence[LoopInputs],
        earlier: Sequence[Traces],
        environment: jinja2.Environment,
    ) -> None:
        super().__init__(search_tests, watch)
        self.traces: Traces = {}
        self._loops = loops
        self._earlier = earlier
        self._environment = environment
        self._variables: dict[str, Any] = {}
        self._inputs: LoopInputs
        self._loop: LoopRun  # the one that is running
        self._skipped_passes = 0
        self._segment_start = (0, 0)  # the pieces and the steps before the current segment

    def text(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        try:
            return super().text(template, variables)
        finally:
            self._earlier = ()  # whatever keeps this run alive must not keep the earlier ones too

    def nbytes(self, counted: Traces) -> int:
        """Return the size of the traces, without the segments that `counted` has too."""
        nbytes = 0
        for number, trace in self.traces.items():
            others = counted[number].segments if number in counted else []
            own = trace.segments[count_identical(others, trace.segments) :]
            nbytes += trace.nbytes + sum(segment.nbytes for segment in own)
        return nbytes

    def show_variables(self, variables: dict[str, Any]) -> None:
        """Take the variables of the loop that is about to begin."""
        self._variables = variables

    def begin_loop(self, number: int, items: Any) -> Any:
        """Write what the loop's first passes wrote last time, as far as they would do the same."""
        is_sequence = type(items) in (list, tuple, range)  # and not an iterator
        self._inputs = self._loops[number]
        loop = LoopRun(
            self._inputs, items if is_sequence else (), self._variables, self._environment
        )
        self._loop = loop
        for traces in self._earlier:
            if number in traces:
                loop.take_over(traces[number], self.last_match)
        segments = loop.trace.segments
        self._skipped_passes = len(segments) * SEGMENT_PASSES
        if segments:
            loop.restore_state()
            self._earlier_pieces += [*self._pieces, *(segment.text for segment in segments)]
            self._pieces.clear()
            self._steps += sum(segment.steps for segment in segments)
            self._watch(self._steps, self._pieces)
        self._begin_segment()
        if is_sequence:
            self.traces[number] = loop.trace
        return items

    def begin_pass(self, loop_context: Any) -> bool:
        """Return whether to skip this pass. If so, the next is the first that has to run."""
        passes = loop_context.index0
        if passes < self._skipped_passes:
            advance(loop_context, self._skipped_passes - 1)
            return True
        if passes % SEGMENT_PASSES == 0 and passes > self._skipped_passes:
            pieces, steps = self._segment_start
            text = "".join(self._pieces[pieces:])
            self._loop.end_segment(text, self._steps - self._search_steps - steps)
            self._begin_segment()
        return False

    # Each of these is one of the questions in `loop_inputs.py`.

    def read(self, number: int, value: Any) -> Any:
        return self._loop.read(number, value)

    def compare(self, number: int, value: Any, other: Any) -> Any:
        return self._loop.compare(number, value, other)

    def item(self, number: int, value: Any, key: Any) -> Any:
        return self._loop.item(number, value, key)

    def count(self, number: int, stop: Any, start: Any, range_function: Any) -> Any:
        return self._loop.count(number, stop, start, range_function)

    def search(self, number: int, items: Any, start: Any) -> list[Any]:
        found = self.last_match(self._inputs.reads[number].search, items, start)
        self._loop.note_search(number, start, bool(found))
        return found

    def _begin_segment(self) -> None:
        self._segment_start = (len(self._pieces), self._steps - self._search_steps)


TEMPLATE_METHODS = (
    *(Run.step, Run.last_match),
    *(ResumingRun.show_variables, ResumingRun.begin_loop, ResumingRun.begin_pass),
    *(ResumingRun.read, ResumingRun.compare, ResumingRun.item, ResumingRun.count),
    ResumingRun.search,
)
