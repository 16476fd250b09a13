"""The edit of an attention layer's code that offers the projections of q, k and v to `project_together`.

                             results = project_together(x, self.q_proj, self.k_proj, self.v_proj)
q = f(self.q_proj(x))   ->   q = f(results.pop(0) if results else self.q_proj(x))
k = f(self.k_proj(x))   ->   k = f(results.pop(0) if results else self.k_proj(x))
v = self.v_proj(x)      ->   v = results.pop(0) if results else self.v_proj(x)
"""

import ast
import re
from typing import Any

from ..function_copies import names_in
from ..source_edits import Edit, parsed_at
from .shared_input import project_together

_RESULTS, _PROJECT_TOGETHER = "_flash_ext_projections", "_flash_ext_project_together"
# What the edited code needs among its globals.
GLOBALS = {_PROJECT_TOGETHER: project_together}
_PROJECTION = re.compile(r"\w+\.[qkv]_proj\(\w+\)")
# A statement of only these runs each of its calls once, and assigns only to names.
_PLAIN_NODES = (
    *(ast.Assign, ast.Call, ast.Attribute, ast.Name, ast.Constant, ast.Tuple, ast.Starred),
    *(ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator, ast.expr_context),
)


def edits_for(function: Any) -> list[Edit]:
    return [join_projections] if "q_proj" in names_in(function) else []


def join_projections(definition: ast.FunctionDef) -> bool:
    body = definition.body
    first = next((index for index in range(len(body) - 2) if _can_join(body[index : index + 3])), None)
    if first is None:
        return False
    statements = body[first : first + 3]
    calls = [_projections_in(statement)[0] for statement in statements]
    arguments = ", ".join(map(ast.unparse, (calls[0].args[0], *(call.func for call in calls))))
    for statement in statements:
        _PreferResults().visit(statement)
    body.insert(first, parsed_at(f"{_RESULTS} = {_PROJECT_TOGETHER}({arguments})", statements[0]))
    return True


class _PreferResults(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not _is_projection(node):
            return self.generic_visit(node)
        choice: Any = parsed_at(f"{_RESULTS}.pop(0) if {_RESULTS} else None", node)
        choice.value.orelse = node
        return choice.value


def _is_projection(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and _PROJECTION.fullmatch(ast.unparse(node))):
        return False
    return isinstance(node.args[0], ast.Name)


def _projections_in(statement: ast.stmt) -> list[Any]:
    return [node for node in ast.walk(statement) if _is_projection(node)]


def _can_join(statements: list[Any]) -> bool:
    """The later projections run early, so they must find their layers and input as they were."""
    if not all(isinstance(each, ast.Assign) and len(_projections_in(each)) == 1 for each in statements):
        return False
    nodes = [node for each in statements for node in ast.walk(each)]
    if not all(isinstance(node, _PLAIN_NODES) and not _changes_in_place(node) for node in nodes):
        return False
    calls = [_projections_in(each)[0] for each in statements]
    inputs, owners = {call.args[0].id for call in calls}, {call.func.value.id for call in calls}
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
    return len(inputs) == 1 and not assigned & (inputs | owners)


def _changes_in_place(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and (node.attr.endswith("_") or type(node.ctx) is ast.Store)
