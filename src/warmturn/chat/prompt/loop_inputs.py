"""Finds all that one of a template's outermost loops can depend on, and makes it note its reads.

The output of a loop's first passes depends on three things:

- *Its items*, up to the one after those passes, which `loop.last` and `loop.nextitem` look at.
- *Its state*: the attributes of namespaces that it sets, and the variables that it may rebind or
  that its macros read. Two runs must begin with the same state.
- *Its inputs*: expressions that it cannot change, such as `ns.last_user` or `messages|length - 1`.

Inputs do change as a history grows. But a pass usually only asks a question of one, as in
`loop.index0 > ns.last_user`, and is not affected so long as the answer stays the same. So each
place that reads an input is rewritten to note its question and the answer, for `resuming.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, nodes
from jinja2.visitor import NodeTransformer

# The filters that a rewritten loop calls. `compiled.py` gives each the run as its first argument.
CallRun = Callable[..., nodes.Expr]

# The questions, beside the comparisons, which have Jinja's names.
WHOLE = "whole"  # the pass may have used all of the value
ITEM = "item"  # it took one item of a list
SEARCH = "search"  # it asked whether any item from some place on passes a test: see `loops.py`

# Each comparison, and the one that gives the same answer with its sides swapped.
_SWAPPED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "lteq": "gteq", "gteq": "lteq"}
# These attributes of `loop` depend on no item after the next.
_LOCAL_ATTRIBUTES = {"index", "index0", "first", "last", "previtem", "nextitem", "cycle"}
_LENGTH_FILTERS = ("length", "count")


@dataclass(frozen=True)
class Read:
    """One place at which a loop reads an input."""

    input: nodes.Expr
    question: str
    search: int = 0  # the number of the test, for SEARCH


@dataclass(frozen=True)
class LoopInputs:
    names: tuple[str, ...]  # of all the variables that the loop may read
    state_names: frozenset[str]  # those whose whole value is state
    holder_names: frozenset[str]  # those from which it reads one of `set_attributes`
    set_attributes: frozenset[str]  # the attributes that it may set, on any namespace
    reads: tuple[Read, ...]


def outermost_loops(body: list[nodes.Node]) -> Iterator[tuple[list[nodes.Node], nodes.For]]:
    """Yield each loop that writes straight to the output and runs at most once, after its list."""
    for statement in body:
        if isinstance(statement, nodes.For):
            yield body, statement
        elif isinstance(statement, nodes.If):
            branches: list[Any] = [statement.body, statement.elif_, statement.else_]
            for branch in branches:
                yield from outermost_loops(branch)


def track_loop(
    template: nodes.Template, loop: nodes.For, call_run: CallRun, run_variable: str
) -> LoopInputs | None:
    """Rewrite a loop to note what it reads, or return None if that cannot all be known."""
    if loop.recursive or loop.test or loop.else_:
        return None
    body = nodes.Template(loop.body)
    macros = _fixed_macros(template)
    called = _reachable(body, macros)
    code: list[nodes.Node] = [body, *called]
    if _looks_far_ahead(body) or any(map(_is_impure, code)):
        return None

    own_names = {"loop", run_variable, *macros, *_names(loop.target)}
    bound = _bound_names(body)
    state_names = set(bound)
    for macro in called:
        state_names |= _names(nodes.Template(macro.body)) - {name.name for name in macro.args}
        state_names.update(*map(_names, macro.defaults))
    state_names -= {"loop", run_variable, *macros}
    set_attributes = {ref.attr for node in code for ref in node.find_all(nodes.NSRef)}
    tracker = _Tracker(own_names | bound, set_attributes, call_run, run_variable)
    names = (_names(body) - own_names) | state_names
    tracker.visit(body)
    return LoopInputs(
        tuple(sorted(names)),
        frozenset(state_names),
        frozenset(tracker.holder_names),
        frozenset(set_attributes),
        tuple(tracker.reads),
    )


def evaluate(expression: nodes.Node, variables: dict[str, Any], environment: Environment) -> Any:
    """Return the value of an input. It may raise whatever the template would."""

    def value(node: nodes.Node) -> Any:
        match node:
            case nodes.Name():
                return variables[node.name]
            case nodes.Const():
                return node.value
            case nodes.Getattr():
                return environment.getattr(value(node.node), node.attr)
            case nodes.Getitem():
                return environment.getitem(value(node.node), value(node.arg))
            case nodes.Add():
                return value(node.left) + value(node.right)
            case nodes.Sub():
                return value(node.left) - value(node.right)
            case nodes.Filter(node=nodes.Expr() as sized):
                return len(value(sized))
        raise AssertionError(node)

    return value(expression)


class _Tracker(NodeTransformer):
    """Rewrites the body of one loop, and owns the list of the reads that it has found."""

    def __init__(
        self, changing: set[str], set_attributes: set[str], call_run: CallRun, run_variable: str
    ) -> None:
        self.reads: list[Read] = []
        self.holder_names: set[str] = set()
        self._changing = changing  # the names that are not inputs
        self._set_attributes = set_attributes
        self._call_run = call_run
        self._search_filter = f"{run_variable}_last_match"

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, nodes.Expr) and self._is_input(node):
            return self._note("read", Read(node, WHOLE))
        return super().visit(node)

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if isinstance(node.node, nodes.Name) and node.attr in self._set_attributes:
            self.holder_names.add(node.node.name)
            return node  # this is state
        return self.generic_visit(node)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        method = node.node
        if not isinstance(method, nodes.Getattr):
            return self.generic_visit(node)
        # A method is a new object each time, so the input is the value that it belongs to.
        node.node = method.node
        self.generic_visit(node)
        method.node, node.node = node.node, method
        return node

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        operand = node.ops[0]
        if len(node.ops) > 1 or operand.op not in _SWAPPED:
            return self.generic_visit(node)
        if self._is_input(node.expr):
            read = Read(node.expr, operand.op)
            return self._note("compare", read, self.visit(operand.expr))
        if self._is_input(operand.expr):
            read = Read(operand.expr, _SWAPPED[operand.op])
            return self._note("compare", read, self.visit(node.expr))
        return self.generic_visit(node)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if self._is_input(node.node) and not isinstance(node.arg, nodes.Slice):
            return self._note("item", Read(node.node, ITEM), self.visit(node.arg))
        return self.generic_visit(node)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        if node.name == self._search_filter:
            search, items, start = node.args
            if self._is_input(items):
                return self._note(
                    "search", Read(items, SEARCH, search.as_const()), self.visit(start)
                )
        return self.generic_visit(node)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        """Make `for i in range(start, INPUT)` ask, for each `i`, whether the input is greater."""
        call = node.iter
        if not (isinstance(call, nodes.Call) and call.node == nodes.Name("range", "load")):
            return self.generic_visit(node)
        is_plain = len(call.args) == 2 and not (call.kwargs or call.dyn_args or call.dyn_kwargs)
        if not (is_plain and self._is_input(call.args[1])):
            return self.generic_visit(node)
        start, stop = call.args
        node.iter = nodes.Const(None)
        self.generic_visit(node)
        node.iter = self._note("count", Read(stop, "gt"), self.visit(start), self.visit(call.node))
        return node

    def _note(self, method: str, read: Read, *operands: nodes.Expr) -> nodes.Expr:
        self.reads.append(read)
        return self._call_run(method, nodes.Const(len(self.reads) - 1), read.input, *operands)

    def _is_input(self, node: nodes.Node) -> bool:
        return self._is_fixed(node) and bool(_names(node))

    def _is_fixed(self, node: nodes.Node) -> bool:
        """Return whether an expression is the same in every pass, and `evaluate` can compute it."""
        match node:
            case nodes.Const():
                return True
            case nodes.Name():
                return node.name not in self._changing
            case nodes.Getattr():
                return node.attr not in self._set_attributes and self._is_fixed(node.node)
            case nodes.Getitem(arg=nodes.Const(value=key)):
                return key not in self._set_attributes and self._is_fixed(node.node)
            case nodes.Add() | nodes.Sub():
                return self._is_fixed(node.left) and self._is_fixed(node.right)
            case nodes.Filter(node=nodes.Expr() as sized, args=[], kwargs=[]):
                return node.name in _LENGTH_FILTERS and self._is_fixed(sized)
        return False


def _fixed_macros(template: nodes.Template) -> dict[str, nodes.Macro]:
    """Return the macros whose names can mean nothing else, by those names."""
    defined = [macro.name for macro in template.find_all(nodes.Macro)]
    rebound = {name.name for name in template.find_all(nodes.Name) if name.ctx != "load"}
    return {
        macro.name: macro
        for macro in template.body
        if isinstance(macro, nodes.Macro)
        and defined.count(macro.name) == 1
        and macro.name not in rebound
    }


def _reachable(body: nodes.Node, macros: dict[str, nodes.Macro]) -> list[nodes.Macro]:
    """Return the macros that a body may call, directly or through others."""
    found: dict[str, nodes.Macro] = {}
    waiting = [body]
    while waiting:
        for name in _names(waiting.pop()) & (macros.keys() - found.keys()):
            found[name] = macros[name]
            waiting.append(macros[name])
    return list(found.values())


def _looks_far_ahead(body: nodes.Node) -> bool:
    """Return whether a body has a use of `loop`, such as `loop.length`, that needs later items."""
    uses = sum(name.name == "loop" for name in body.find_all(nodes.Name))
    local_uses = sum(
        use.node == nodes.Name("loop", "load") and use.attr in _LOCAL_ATTRIBUTES
        for use in body.find_all(nodes.Getattr)
    )
    return uses > local_uses


def _is_impure(code: nodes.Node) -> bool:
    """Return whether code may depend on more than the values of the variables that it names."""
    constants = {constant.value for constant in code.find_all(nodes.Const)}  # as in map("random")
    filters = {each.name for each in code.find_all(nodes.Filter)}
    compares_identity = any(
        test.name == "sameas" and not all(isinstance(arg, nodes.Const) for arg in test.args)
        for test in code.find_all(nodes.Test)
    )
    has_blocks = code.find(nodes.Block) is not None
    return (
        compares_identity or has_blocks or "sameas" in constants or "random" in constants | filters
    )


def _bound_names(code: nodes.Node) -> set[str]:
    stored = {name.name for name in code.find_all(nodes.Name) if name.ctx != "load"}
    return stored | {macro.name for macro in code.find_all(nodes.Macro)}


def _names(code: nodes.Node) -> set[str]:
    """Return the name of each variable in some code, which may be just that name."""
    found = [code, *code.find_all((nodes.Name, nodes.NSRef))]
    return {node.name for node in found if isinstance(node, nodes.Name | nodes.NSRef)}
