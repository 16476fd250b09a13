"""Compiles a function again from an edited copy of its source, for changes that new globals cannot make."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable
from types import CodeType
from typing import Any

from .function_copies import codes_in

# Changes a definition in place, and says whether it changed anything. It must be hashable.
Edit = Callable[[ast.FunctionDef], bool]


def definition_of(function: Any) -> ast.FunctionDef | None:
    """Of the function inside any decorators. None unless its file holds the very code that it runs."""
    found = _parse(inspect.unwrap(function).__code__)
    return None if found is None else found[1]


def edited_code(function: Any, *edits: Edit) -> CodeType | None:
    """For `with_globals`. None if there is no source, or no edit applies."""
    code = inspect.unwrap(function).__code__
    return _edited_code(code, code.co_filename, edits) if edits else None


def parsed_at(source: str, place: ast.stmt | ast.expr) -> ast.stmt:
    """One statement, which tracebacks show at `place`."""
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


@functools.cache
def _edited_code(code: CodeType, filename: str, edits: tuple[Edit, ...]) -> CodeType | None:
    """Equal code objects may come from different files, so the name is a part of the key."""
    if (found := _parse(code)) is None:
        return None
    tree, definition = found
    changed = [edit(definition) for edit in edits]
    edited = _compile(ast.fix_missing_locations(tree), code) if any(changed) else None
    return edited if edited is not None and edited.co_freevars == code.co_freevars else None


def _parse(code: CodeType) -> tuple[ast.Module, ast.FunctionDef] | None:
    """The whole file, since a function's class and its file's imports affect how it compiles."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return None
    if _compile(tree, code) != code:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first_line == code.co_firstlineno:
                return tree, node
    return None


def _compile(tree: ast.Module, like: CodeType) -> CodeType | None:
    codes = codes_in(compile(tree, like.co_filename, "exec", dont_inherit=True))
    same = (
        code for code in codes if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno)
    )
    return next(same, None)
