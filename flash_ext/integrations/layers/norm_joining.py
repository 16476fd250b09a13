"""The edit of an attention layer's code that lets the norms of q and k wait for their rotation.

    q = self.q_norm(x).transpose(1, 2)   ->   q = defer(self.q_norm, x).transpose(1, 2)
    y = f(q)                             ->   y = f(resolve(q))
    q, k = rotary(q, k, cos, sin)        ->   q, k = rotate_both(rotary, q, k, cos, sin)
                                              q, k = resolve(q), resolve(k)

So any other use of q, and a branch that leaves the rotation out, get the norm's result.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..function_copies import names_in
from ..local_functions import statement_lists
from ..source_edits import parsed_at
from . import deferred_norms

_DEFER, _RESOLVE, _ROTATE_BOTH = "_flash_ext_defer", "_flash_ext_resolve", "_flash_ext_rotate_both"
# What the edited code needs among its globals.
GLOBALS = {
    _DEFER: deferred_norms.defer,
    _RESOLVE: deferred_norms.resolve,
    _ROTATE_BOTH: deferred_norms.rotate_both,
}
_VIEWS = ("transpose", "unflatten")  # those that a DeferredNorm has, each with two arguments


@dataclass(frozen=True)
class JoinNorms:
    """Joins them with the first call of the rotary function `name`."""

    name: str
    takes_both: bool

    def __call__(self, definition: ast.FunctionDef) -> bool:
        found = next(self._rotations(definition.body), None)
        if found is None:
            return False
        last, body, index, names = found
        before = definition.body[: last + 1]
        norms = [(place, node) for place, top in enumerate(before) for node in _norms_in(top, names)]
        if {node.targets[0].id for _, node in norms} != set(names) or not _assigned_in(before) >= set(names):
            return False
        first = norms[0][0]
        if not all(map(_changes_nothing, _nodes(before[first:]))):
            return False

        rotation: Any = body[index]
        others = rotation.value.args[2 if self.takes_both else 1 :]
        joined: Any = parsed_at(
            "{0}, {1} = {2}({3}, {0}, {1})".format(*names, _ROTATE_BOTH, self.name), rotation
        )
        waiting = joined.value.args[1:]
        joined.value.args += others
        joined.value.keywords = rotation.value.keywords
        body[index] = joined
        if not self.takes_both:
            body[index + 1] = ast.copy_location(ast.Pass(), rotation)
            last += body is definition.body
        for _, node in norms:
            call = _below_views(node.value)
            call.func, call.args = ast.Name(_DEFER, ast.Load()), [call.func, *call.args]
        window = definition.body[first : last + 1]
        waiting += [_below_views(node.value) for node in _nodes(window) if _is_view_of_itself(node, names)]
        for statement in window:
            _Resolver(names, waiting).visit(statement)
        definition.body.insert(
            last + 1, parsed_at("{0}, {1} = {2}({0}), {2}({1})".format(*names, _RESOLVE), joined)
        )
        return True

    def _rotations(self, statements: list[ast.stmt]) -> Iterator[tuple[int, list[ast.stmt], int, list[str]]]:
        """The place of the outermost statement, the list and place of the call, and the names of q and k."""
        for place, top in enumerate(statements):
            inner = [
                (body, i)
                for node in ast.walk(top)
                for body in statement_lists(node)
                for i in range(len(body))
            ]
            for body, index in ((statements, place), *inner):
                if names := self._rotated_names(body[index : index + (1 if self.takes_both else 2)]):
                    yield place, body, index, names

    def _rotated_names(self, statements: list[Any]) -> list[str]:
        """Of `q, k = f(q, k, ...)`, or of `q = f(q, ...)` and `k = f(k, ...)` with equal other arguments."""
        count, names, rests = 2 if self.takes_both else 1, [], set()
        for node in statements:
            is_call = (
                isinstance(node, ast.Assign) and len(node.targets) == 1 and isinstance(node.value, ast.Call)
            )
            if not is_call or ast.unparse(node.value.func) != self.name:
                return []
            targets = getattr(node.targets[0], "elts", node.targets)
            inputs, rest = node.value.args[:count], [*node.value.args[count:], *node.value.keywords]
            if not all(isinstance(x, ast.Name) for x in (*targets, *inputs)):
                return []
            if [x.id for x in targets] != [x.id for x in inputs]:
                return []
            names += [x.id for x in inputs]
            if any(isinstance(x, ast.Name) and x.id in names for x in _nodes(rest)):
                return []
            rests.add(tuple(map(ast.dump, rest)))
        return names if len(set(names)) == 2 and len(rests) == 1 else []


def edits_for(function: Any, stand_ins: dict[str, Any]) -> list[JoinNorms]:
    """At most one, since an edit would take another's DeferredNorms for tensors."""
    if not any("norm" in name for name in names_in(function)):
        return []
    turning = [(name, each) for name, each in stand_ins.items() if getattr(each, "only_turns", False)]
    return [JoinNorms(name, each.takes_both) for name, each in turning[:1]]


class _Resolver(ast.NodeTransformer):
    def __init__(self, names: list[str], waiting: list[ast.AST]) -> None:
        self.names, self.waiting = names, waiting

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self.names or not isinstance(node.ctx, ast.Load) or node in self.waiting:
            return node
        return ast.copy_location(ast.Call(ast.Name(_RESOLVE, ast.Load()), [node], []), node)


def _nodes(roots: list[Any]) -> Iterator[Any]:
    return (node for root in roots for node in ast.walk(root))


def _assigned_in(statements: list[ast.stmt]) -> set[str]:
    """Whichever branches are taken."""
    targets = [target for node in statements if isinstance(node, ast.Assign) for target in node.targets]
    return {x.id for x in _nodes(targets) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}


def _is_assignment(node: Any, names: list[str]) -> bool:
    return isinstance(node, ast.Assign) and len(node.targets) == 1 and ast.unparse(node.targets[0]) in names


def _is_plain_call(node: Any, arguments: int) -> bool:
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not node.keywords
    return (
        is_method and len(node.args) == arguments and not any(isinstance(x, ast.Starred) for x in node.args)
    )


def _below_views(node: Any) -> Any:
    while _is_plain_call(node, 2) and node.func.attr in _VIEWS:
        node = node.func.value
    return node


def _norms_in(statement: ast.stmt, names: list[str]) -> Iterator[Any]:
    for node in _nodes([statement]):
        call: Any = _below_views(node.value) if _is_assignment(node, names) else None
        if _is_plain_call(call, 1) and "norm" in call.func.attr:
            yield node


def _is_view_of_itself(node: Any, names: list[str]) -> bool:
    return _is_assignment(node, names) and ast.unparse(_below_views(node.value)) == node.targets[0].id


def _changes_nothing(node: Any) -> bool:
    """A norm that waits must find its input, its weight and the modes as they were."""
    if isinstance(node, ast.stmt):
        return isinstance(node, (ast.Assign, ast.If, ast.Pass))
    if isinstance(node, (ast.Attribute, ast.Subscript)):
        return isinstance(node.ctx, ast.Load) and not getattr(node, "attr", "").endswith("_")
    return not isinstance(node, ast.keyword) or node.arg not in ("out", "inplace")
