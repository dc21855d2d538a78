"""Runs a chat template as transformers does, but in counted steps that can be interrupted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

from warmturn.chat.prompt.scans import search_of, stop_when_settled

# Is given the count of steps and the pieces of text so far. It stops the template by raising.
Watch = Callable[[int, Sequence[str]], None]

_RUN = "warmturn_run"  # the variable through which a template reaches its `_Run`
_STEPS_BETWEEN_LOOKS = 32
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Program:
    """A step is one pass of a loop, or one call of a macro."""

    def __init__(self, source: str, edit: Callable[[str], str]) -> None:
        """`edit` changes each string that the source holds."""
        tree = _environment().parse(source)
        # The names that it may read. Other variables need not be passed.
        self.names = {name.name for name in tree.find_all(nodes.Name)}
        for node, field in _strings(tree):
            setattr(node, field, edit(getattr(node, field)))
        self._testers: list[jinja2.Template] = []
        for loop in list(tree.find_all(nodes.For)):
            self._shorten(loop)
            loop.body.insert(0, nodes.ExprStmt(_call("step")))
            if loop.test:
                loop.test = nodes.And(_call("step"), loop.test)
        for macro in list(tree.find_all(nodes.Macro)):
            macro.body.insert(0, nodes.ExprStmt(_call("step")))
        self._compiled = _compile(tree)

    def run(self, variables: Mapping[str, Any], watch: Watch) -> str:
        run = _Run(self._testers, watch)
        for piece in self._compiled.generate({**variables, _RUN: run}):
            run.pieces.append(piece)
        return "".join(run.pieces)

    def _shorten(self, loop: nodes.For) -> None:
        if search := search_of(loop):
            tester, items, start = search
            loop.iter = _call("last_passing", nodes.Const(len(self._testers)), items, start)
            self._testers.append(_compile(tester))
        else:
            stop_when_settled(loop)


def strings_in(source: str) -> list[str]:
    """The text between a template's tags, and the string constants inside them."""
    return [getattr(node, field) for node, field in _strings(_environment().parse(source))]


class _Run:
    """The state of one rendering."""

    def __init__(self, testers: Sequence[jinja2.Template], watch: Watch) -> None:
        self.pieces: list[str] = []
        self._testers = testers
        self._watch = watch
        self._steps = 0
        # By tester: the sequence that it was last given, and the last index there that passed.
        self._searched: dict[int, tuple[Sequence[Any], int]] = {}

    def step(self) -> bool:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_LOOKS == 0:
            self._watch(self._steps, self.pieces)
        return True

    def last_passing(self, tester: int, items: Sequence[Any], start: int) -> list[Any]:
        """The last of `items[start:]` that passes a test, if any does."""
        if tester not in self._searched or self._searched[tester][0] is not items:
            verdicts = self._testers[tester].generate(items=items)
            passing = [i for i, verdict in enumerate(verdicts) if self.step() and verdict == "1"]
            self._searched[tester] = (items, max(passing, default=-1))
        last = self._searched[tester][1]
        return [items[last]] if last in range(len(items))[start:] else []


class _Sandbox(ImmutableSandboxedEnvironment):
    """Gives the same answers as its parent, whose checks take most of a rendering's time."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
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
            self._safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._safe[key]


@cache
def _environment() -> jinja2.Environment:
    """Has the options, tags, filters and functions that transformers gives a template."""
    stock = _compile_jinja_template("").environment
    environment = _Sandbox(
        trim_blocks=stock.trim_blocks,
        lstrip_blocks=stock.lstrip_blocks,
        extensions=[type(extension) for extension in stock.extensions.values()],
    )
    environment.globals.update(stock.globals)
    environment.filters.update(stock.filters)
    # Filters, because the sandbox's checks make a call of a method slow.
    environment.filters[f"{_RUN}_step"] = _Run.step
    environment.filters[f"{_RUN}_last_passing"] = _Run.last_passing
    return environment


def _call(method: str, *arguments: nodes.Expr) -> nodes.Expr:
    run = nodes.Name(_RUN, "load")
    return nodes.Filter(run, f"{_RUN}_{method}", list(arguments), [], None, None)


def _compile(tree: nodes.Template) -> jinja2.Template:
    environment = _environment()
    tree.set_lineno(1)  # only where there is none
    tree.set_environment(environment)
    return environment.from_string(tree)


def _strings(tree: nodes.Template) -> Iterator[tuple[nodes.Node, str]]:
    """Each node that holds a string, with the name of that field."""
    for data in tree.find_all(nodes.TemplateData):
        yield data, "data"
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str):
            yield constant, "value"
