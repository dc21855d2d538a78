"""Shortens the loops with which templates look through the history once for every message.

Jinja had no `break`, so Gemma 4's and gpt-oss's templates take time in the square of the history's
length. Each rewrite here leaves the output as it was.
"""

from copy import copy

from jinja2 import nodes


def stop_when_settled(loop: nodes.For) -> None:
    """Break out of a loop that a flag has turned off: no later pass could turn it on again."""
    branch = _only_branch(loop)
    if branch is None:
        return
    if not branch.body and _is_flag(branch.test, loop):
        # {% if scan.stopped %}{% elif ... %}
        branch.body = [nodes.Break()]
    elif not (branch.elif_ or branch.else_):
        # {% if not scan.found and ... %}
        first = branch.test
        while isinstance(first, nodes.And):
            first = first.left
        if _is_flag(first, loop):
            loop.body.insert(0, nodes.If(nodes.Not(first), [nodes.Break()], [], []))


def search_of(loop: nodes.For) -> tuple[nodes.Template, nodes.Expr, nodes.Expr] | None:
    """Recognise a loop that only asks whether any item from some index on passes a test:

        {% for later in messages[start:] %}{% if TEST %}{% set ns.found = true %}{% endif %}...

    Returns a template that writes 1 or 0 for each of `items`, then the sequence and the start.
    """
    branch = _only_branch(loop)
    if branch is None or branch.elif_ or branch.else_ or loop.test:
        return None
    if not (isinstance(loop.target, nodes.Name) and _names(branch.test) == {loop.target.name}):
        return None
    if not all(_sets_a_flag(statement) for statement in branch.body):
        return None
    if not (isinstance(loop.iter, nodes.Getitem) and isinstance(loop.iter.node, nodes.Name)):
        return None
    part = loop.iter.arg
    if not isinstance(part, nodes.Slice) or part.start is None or part.stop or part.step:
        return None
    verdict = nodes.CondExpr(branch.test, nodes.Const("1"), nodes.Const("0"))
    tester = copy(loop)
    tester.iter = nodes.Name("items", "load")
    tester.body = [nodes.Output([verdict])]
    return nodes.Template([tester]), loop.iter.node, part.start


def _only_branch(loop: nodes.For) -> nodes.If | None:
    if loop.else_ or loop.recursive or len(loop.body) != 1:
        return None
    return loop.body[0] if isinstance(loop.body[0], nodes.If) else None


def _is_flag(test: nodes.Node, loop: nodes.For) -> bool:
    """Whether `test` is `a.b` or `not a.b`, where `a` is the same in every pass."""
    if isinstance(test, nodes.Not):
        test = test.node
    if not (isinstance(test, nodes.Getattr) and isinstance(test.node, nodes.Name)):
        return False
    return test.node.name not in {"loop", *_names(loop.target)}


def _sets_a_flag(statement: nodes.Node) -> bool:
    return (
        isinstance(statement, nodes.Assign)
        and isinstance(statement.target, nodes.NSRef)
        and isinstance(statement.node, nodes.Const)
    )


def _names(node: nodes.Node) -> set[str]:
    return {
        each.name for each in [node, *node.find_all(nodes.Name)] if isinstance(each, nodes.Name)
    }
