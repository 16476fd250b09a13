"""Which parts of a method can run, given the settings of its module."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from torch import nn

from .function_copies import names_in

# A condition made only of these reads attributes and compares them. It calls nothing.
_SIMPLE = (ast.Attribute, ast.Compare, ast.Constant, ast.List, ast.Subscript, ast.Tuple, ast.cmpop, ast.Load)


def live_names(method: Any, module: nn.Module) -> set[str]:
    """The names that it mentions, less those behind a false condition such as `if self.fused:`.

    Without the method's source, every branch counts.
    """
    names, definition = set(names_in(method)), _definition(inspect.unwrap(method))
    if definition is None or not definition.args.args:
        return names
    live = _live_nodes(definition, {definition.args.args[0].arg: module})
    return names - (_names(ast.walk(definition)) - _names(live))


@functools.cache
def _definition(function: Any) -> ast.FunctionDef | None:
    try:
        statement = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError, TypeError):
        return None
    return statement if isinstance(statement, ast.FunctionDef) else None


def _names(nodes: Iterator[ast.AST]) -> set[str]:
    return {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in nodes
        if isinstance(node, (ast.Name, ast.Attribute))
    }


def _live_nodes(node: Any, known: dict[str, Any]) -> Iterator[ast.AST]:
    """`node` may be a list of them."""
    if isinstance(node, list):
        for statement in node:
            yield from _live_nodes(statement, known)
            if _leaves(statement, known):
                return
    elif isinstance(node, (ast.If, ast.IfExp)):
        for part in (node.test, *_live_branches(node, known)):
            yield from _live_nodes(part, known)
    elif isinstance(node, ast.AST):
        yield node
        for _, child in ast.iter_fields(node):
            yield from _live_nodes(child, known)


def _live_branches(node: ast.If | ast.IfExp, known: dict[str, Any]) -> list[Any]:
    truth = _truth(node.test, known)
    return [node.body, node.orelse] if truth is None else [node.body if truth else node.orelse]


def _leaves(statement: Any, known: dict[str, Any]) -> bool:
    """Whether the statement after it never runs."""
    if isinstance(statement, ast.If):
        branches = _live_branches(statement, known)
        return all(any(_leaves(each, known) for each in branch) for branch in branches)
    return isinstance(statement, (ast.Return, ast.Raise))


def _truth(test: ast.expr, known: dict[str, Any]) -> bool | None:
    """None if it depends on the call."""
    if isinstance(test, ast.BoolOp):
        decisive, parts = isinstance(test.op, ast.Or), [_truth(part, known) for part in test.values]
        return decisive if decisive in parts else None if None in parts else not decisive
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        opposite = _truth(test.operand, known)
        return None if opposite is None else not opposite
    nodes = list(ast.walk(test))
    simple = all(
        node.id in known if isinstance(node, ast.Name) else isinstance(node, _SIMPLE) for node in nodes
    )
    if not simple or "training" in _names(iter(nodes)):
        return None
    try:
        return bool(eval(compile(ast.Expression(test), "<condition>", "eval"), dict(known)))
    except Exception:
        return None
