"""Shortens the loops with which some templates look through the whole history for every message.

Plain Jinja has no `break`, so such a loop goes on after it has its answer. That makes Gemma 4's and
gpt-oss's templates take quadratic time. No rewrite here changes a template's output.
"""

from copy import copy
from itertools import takewhile
from typing import NamedTuple

from jinja2 import nodes


class Search(NamedTuple):
    """The parts of a loop that asks whether any of `items[start:]` passes a test."""

    test: nodes.Template  # writes "1" or "0" for each item of its variable `items`
    items: nodes.Expr
    start: nodes.Expr


def add_early_break(loop: nodes.For) -> None:
    """Make a loop break once a flag has disabled its whole body.

    Nothing in the body runs after that, so no later pass could change the flag back.
    """
    counters = len(list(takewhile(lambda statement: _sets_a_counter(statement, loop), loop.body)))
    branch = _sole_if(loop, skipped=counters)
    if branch is None:
        return
    if not branch.body and _is_flag(branch.test, loop):
        # {% if scan.stopped %}{% elif ... %}
        branch.body = [nodes.Break()]
    elif not (branch.elif_ or branch.else_):
        # {% if not scan.found and ... %}
        first_condition = branch.test
        while isinstance(first_condition, nodes.And):
            first_condition = first_condition.left
        if _is_flag(first_condition, loop):
            early_break = nodes.If(nodes.Not(first_condition), [nodes.Break()], [], [])
            loop.body.insert(counters, early_break)


def as_search(loop: nodes.For) -> Search | None:
    """Return the parts of a loop that has the form below, or None for any other loop.

    {% for later in messages[start:] %}{% if TEST %}{% set ns.found = true %}{% endif %}{% endfor %}

    TEST may read no variable but the loop's own, so that an item's result never changes.
    """
    branch = _sole_if(loop)
    if branch is None or branch.elif_ or branch.else_ or loop.test:
        return None
    if not (isinstance(loop.target, nodes.Name) and _names_in(branch.test) == {loop.target.name}):
        return None
    if not all(_sets_a_flag(statement) for statement in branch.body):
        return None
    if not (isinstance(loop.iter, nodes.Getitem) and isinstance(loop.iter.node, nodes.Name)):
        return None
    bounds = loop.iter.arg
    if not isinstance(bounds, nodes.Slice) or bounds.start is None or bounds.stop or bounds.step:
        return None
    verdict = nodes.CondExpr(branch.test, nodes.Const("1"), nodes.Const("0"))
    test_loop = copy(loop)
    test_loop.iter = nodes.Name("items", "load")
    test_loop.body = [nodes.Output([verdict])]
    return Search(nodes.Template([test_loop]), loop.iter.node, bounds.start)


def _sole_if(loop: nodes.For, skipped: int = 0) -> nodes.If | None:
    """Return the `if` that is all of a plain loop's body but `skipped` statements, or None."""
    if loop.else_ or loop.recursive or len(loop.body) != skipped + 1:
        return None
    last = loop.body[-1]
    return last if isinstance(last, nodes.If) else None


def _sets_a_counter(statement: nodes.Node, loop: nodes.For) -> bool:
    """Return whether the statement is like `{% set index = messages|length - loop.index %}`.

    It has no effect outside its pass, and if it can fail then it does so in the first pass.
    """

    def is_count(node: nodes.Node) -> bool:
        if isinstance(node, nodes.Add | nodes.Sub):
            return is_count(node.left) and is_count(node.right)
        if isinstance(node, nodes.Filter):
            is_length = node.name == "length" and isinstance(node.node, nodes.Name)
            return is_length and _names_in(node).isdisjoint(_names_in(loop.target))
        if isinstance(node, nodes.Getattr):
            return node.node == nodes.Name("loop", "load") and node.attr in ("index", "index0")
        return isinstance(node, nodes.Const)

    if not (isinstance(statement, nodes.Assign) and isinstance(statement.target, nodes.Name)):
        return False
    return is_count(statement.node)


def _is_flag(test: nodes.Node, loop: nodes.For) -> bool:
    """Return whether `test` is `a.b` or `not a.b`, where `a` is the same in every pass."""
    if isinstance(test, nodes.Not):
        test = test.node
    if not (isinstance(test, nodes.Getattr) and isinstance(test.node, nodes.Name)):
        return False
    assigned = [each.target for each in loop.body if isinstance(each, nodes.Assign)]
    changing = {"loop"}.union(*map(_names_in, [loop.target, *assigned]))
    return test.node.name not in changing


def _sets_a_flag(statement: nodes.Node) -> bool:
    """Return whether the statement is `{% set namespace.name = CONSTANT %}`."""
    return (
        isinstance(statement, nodes.Assign)
        and isinstance(statement.target, nodes.NSRef)
        and isinstance(statement.node, nodes.Const)
    )


def _names_in(node: nodes.Node) -> set[str]:
    names = {name.name for name in node.find_all(nodes.Name)}
    if isinstance(node, nodes.Name):  # `find_all` leaves the node itself out
        names.add(node.name)
    return names
