"""Functions that another defines or imports in its own body. An edit makes globals of their names."""

import ast
import functools
import importlib
import inspect
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from .function_copies import codes_in
from .source_edits import definition_of


@dataclass(frozen=True)
class LocalFunction:
    """Calls such a function from outside, and unlike it can be pickled."""

    owner: Any
    name: str
    function: Any = field(compare=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return local_function, (self.owner, self.name)


@dataclass(frozen=True)
class MakeGlobal:
    """The edit that drops the statements which bind these names."""

    names: tuple[str, ...]

    def __call__(self, definition: ast.FunctionDef) -> bool:
        for node in ast.walk(definition):
            for body in statement_lists(node):
                body[:] = [
                    ast.copy_location(ast.Pass(), each) if _bound_name(each) in self.names else each
                    for each in body
                ]
        return bool(self.names)


def statement_lists(node: ast.AST) -> list[list[ast.stmt]]:
    """Its body, its else branch and the like."""
    lists = (value for _, value in ast.iter_fields(node) if isinstance(value, list))
    return [value for value in lists if value and isinstance(value[0], ast.stmt)]


def local_names(owner: Any) -> tuple[str, ...]:
    return getattr(getattr(inspect.unwrap(owner), "__code__", None), "co_varnames", ())


@functools.cache
def local_function(owner: Any, name: str) -> LocalFunction | None:
    """None unless the name has one meaning, which owes nothing to the owner's other variables."""
    definition, inner = definition_of(owner), inspect.unwrap(owner)
    if definition is None or name in inner.__globals__ or name in inspect.signature(owner).parameters:
        return None
    nodes = list(ast.walk(definition))
    statements: list[Any] = [node for node in nodes if _bound_name(node) == name]
    assigned = any(
        isinstance(x, ast.Name) and x.id == name and not isinstance(x.ctx, ast.Load) for x in nodes
    )
    if assigned or len(set(map(ast.dump, statements))) != 1:
        return None

    statement = statements[0]
    if isinstance(statement, ast.ImportFrom):
        path = "." * statement.level + (statement.module or "")
        module = importlib.import_module(path, inner.__globals__.get("__package__"))
        return LocalFunction(owner, name, getattr(module, statement.names[0].name))
    code = next(code for code in codes_in(inner.__code__) if code.co_name == name)
    if code.co_freevars or statement.decorator_list or statement.args.defaults or statement.args.kwonlyargs:
        return None
    return LocalFunction(owner, name, FunctionType(code, inner.__globals__))


def _bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.ImportFrom) and len(node.names) == 1:
        return node.names[0].asname or node.names[0].name
    return node.name if isinstance(node, ast.FunctionDef) else None
