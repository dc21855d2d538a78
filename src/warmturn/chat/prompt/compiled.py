"""Runs a chat template as transformers does, but in counted steps that can be interrupted.

A *step* is one pass of a loop, or one call of a macro. A call that counts it is put into the
template's syntax tree before that is compiled.

Templates that were written for llama.cpp's engine run too. They may change a list or a dictionary,
use the filter `from_json`, and give `tojson` the result of `map`.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from types import GeneratorType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

from warmturn.chat.intake import whole_unicode
from warmturn.chat.prompt.loops import add_early_break, as_search

# It is called with the count of steps and the pieces of text so far, and stops a run by raising.
Watch = Callable[[int, Sequence[str]], None]

_RUN_VARIABLE = "warmturn_run"  # through this, a template reaches its `_Run`
_STEPS_BETWEEN_WATCHES = 32
_DICT_ATTRIBUTES = frozenset(dir(dict))
_MUTATING_METHODS = {"append", "extend", "insert", "pop", "remove", "setdefault", "update"}


class CompiledTemplate:
    """One Jinja template, ready to run. Any thread may run it: a `_Run` has all that changes."""

    def __init__(self, source: str, edit_string: Callable[[str], str]) -> None:
        """Compile `source`, with `edit_string` applied to each string in it."""
        tree = _environment().parse(source)
        # Every name that the template may read. Other variables need not be passed to it.
        self.names = {name.name for name in tree.find_all(nodes.Name)}
        for node, field in _string_fields(tree):
            setattr(node, field, edit_string(getattr(node, field)))
        self._mutates = any(
            isinstance(call.node, nodes.Getattr) and call.node.attr in _MUTATING_METHODS
            for call in tree.find_all(nodes.Call)
        )
        self._search_tests: list[jinja2.Template] = []
        for loop in list(tree.find_all(nodes.For)):
            self._shorten(loop)
            loop.body.insert(0, nodes.ExprStmt(_call_run("step")))
            if loop.test:  # an item that the loop's filter skips takes a step too
                loop.test = nodes.And(_call_run("step"), loop.test)
        for macro in list(tree.find_all(nodes.Macro)):
            macro.body.insert(0, nodes.ExprStmt(_call_run("step")))
        self._compiled = _compile(tree, self._mutates)

    def run(self, variables: Mapping[str, Any], watch: Watch) -> str:
        """Return the template's output, and call `watch` every few steps on the way."""
        run = _Run(self._search_tests, watch)
        if self._mutates:
            variables = _copy(dict(variables))  # so that it changes nothing of its caller's
        for piece in self._compiled.generate({**variables, _RUN_VARIABLE: run}):
            run.pieces.append(piece)
        return "".join(run.pieces)

    def _shorten(self, loop: nodes.For) -> None:
        """Rewrite the loop to take fewer passes, if it has one of the forms in `loops.py`."""
        # A search's result is kept for the whole run, so its items must not change.
        search = None if self._mutates else as_search(loop)
        if search is None:
            add_early_break(loop)
            return
        search_index = nodes.Const(len(self._search_tests))
        loop.iter = _call_run("last_match", search_index, search.items, search.start)
        self._search_tests.append(_compile(search.test))


def strftime_now(date_format: str) -> str:
    """Return the time as transformers gives it to a template."""
    now: Any = _environment().globals["strftime_now"]
    return str(now(date_format))


def strings_in(source: str) -> list[str]:
    """Return the text between a template's tags, and the string constants inside them."""
    return [getattr(node, field) for node, field in _string_fields(_environment().parse(source))]


class _Run:
    """Owns the state of one rendering: its text, its count of steps and its searches' results."""

    def __init__(self, search_tests: Sequence[jinja2.Template], watch: Watch) -> None:
        self.pieces: list[str] = []
        self._search_tests = search_tests
        self._watch = watch
        self._steps = 0
        # For each search: the items that it was last given, and the index of their last match.
        self._last_matches: dict[int, tuple[Sequence[Any], int | None]] = {}

    def step(self) -> bool:
        """Count one step. The result is always true, so that a loop's filter can include this."""
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_WATCHES == 0:
            self._watch(self._steps, self.pieces)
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
            self.step()
            if verdict == "1":
                last = index
        return last


class _FastSandbox(ImmutableSandboxedEnvironment):
    """Gives the same answers as Jinja's sandbox, whose checks take most of a rendering's time.

    It owns a cache of which attributes are safe, by type.
    """

    def __init__(self, allows_mutation: bool, **options: Any) -> None:
        super().__init__(**options)
        self._rules = SandboxedEnvironment if allows_mutation else ImmutableSandboxedEnvironment
        self._safe: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            if attribute in obj:
                return obj[attribute]
            return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = (type(obj), attr)
        if key not in self._safe:
            self._safe[key] = self._rules.is_safe_attribute(self, obj, attr, value)
        return self._safe[key]


@cache
def _environment(allows_mutation: bool = False) -> jinja2.Environment:
    """Return an environment with the options, tags, filters and functions of transformers' own."""
    hf_environment = _compile_jinja_template("").environment
    environment = _FastSandbox(
        allows_mutation,
        trim_blocks=hf_environment.trim_blocks,
        lstrip_blocks=hf_environment.lstrip_blocks,
        extensions=[type(extension) for extension in hf_environment.extensions.values()],
    )
    environment.globals.update(hf_environment.globals)
    environment.filters.update(hf_environment.filters)
    hf_to_json: Callable[..., str] = hf_environment.filters["tojson"]

    def to_json(value: Any, *arguments: Any, **options: Any) -> str:
        listed = list(value) if isinstance(value, GeneratorType) else value
        return hf_to_json(listed, *arguments, **options)

    environment.filters["tojson"] = to_json
    environment.filters["from_json"] = _from_json
    # `_Run`'s methods are offered as filters, because the sandbox's checks make method calls slow.
    environment.filters[f"{_RUN_VARIABLE}_step"] = _Run.step
    environment.filters[f"{_RUN_VARIABLE}_last_match"] = _Run.last_match
    return environment


def _from_json(text: str) -> Any:
    # An escape in a client's JSON may spell a lone surrogate, which would pass for a stamp.
    return json.loads(whole_unicode(json.dumps(json.loads(text), ensure_ascii=False)))


def _copy(value: Any) -> Any:
    """Return a copy of JSON data that shares no list or dictionary with it."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_copy, value))
    return value


def _call_run(method: str, *arguments: nodes.Expr) -> nodes.Expr:
    """Return the expression with which a template calls a method of its `_Run`."""
    run = nodes.Name(_RUN_VARIABLE, "load")
    return nodes.Filter(run, f"{_RUN_VARIABLE}_{method}", list(arguments), [], None, None)


def _compile(tree: nodes.Template, allows_mutation: bool = False) -> jinja2.Template:
    environment = _environment(allows_mutation)
    tree.set_lineno(1)  # this changes only the nodes that have no line number
    tree.set_environment(environment)
    return environment.from_string(tree)


def _string_fields(tree: nodes.Template) -> Iterator[tuple[nodes.Node, str]]:
    """Yield each node that holds a string, with the name of the field that holds it."""
    for data in tree.find_all(nodes.TemplateData):
        yield data, "data"
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str):
            yield constant, "value"
