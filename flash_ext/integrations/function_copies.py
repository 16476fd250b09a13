"""Changes what one layer calls by a global name. Replacing the global itself would change every model."""

import inspect
from types import CellType, CodeType, FunctionType
from typing import Any


def names_in(function: Any) -> tuple[str, ...]:
    """The globals and attributes that a function's code mentions."""
    function = inspect.unwrap(function)
    codes = codes_in(function.__code__) if isinstance(function, FunctionType) else []
    return tuple(dict.fromkeys(name for code in codes for name in code.co_names))


def codes_in(code: CodeType) -> list[CodeType]:
    """Itself, and the code of the lambdas, comprehensions and functions inside it."""
    nested = (codes_in(value) for value in code.co_consts if isinstance(value, CodeType))
    return [code, *(each for codes in nested for each in codes)]


def globals_of(function: Any) -> dict[str, Any]:
    """Only those that it mentions."""
    known = getattr(inspect.unwrap(function), "__globals__", {})
    return {name: known[name] for name in names_in(function) if name in known}


def with_globals(function: Any, replacements: dict[str, Any], edited: CodeType | None = None) -> FunctionType:
    """A copy of a function, and of the decorators around it, that sees other values for some globals.

    `edited` takes the place of the function's own code.
    """
    inner = getattr(function, "__wrapped__", None)
    code, names, cells = function.__code__, function.__globals__, function.__closure__
    if inner is None:
        code, names = _own_copy(edited or code), {**names, **replacements}
        names.pop("__name__", None)  # With it, torch.compile would read the original file's globals.
    else:
        index = [cell.cell_contents is inner for cell in cells].index(True)
        inner = with_globals(inner, replacements, edited)
        cells = (*cells[:index], CellType(inner), *cells[index + 1 :])
    duplicate = FunctionType(code, names, function.__name__, function.__defaults__, cells)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    if inner is not None:
        duplicate.__wrapped__ = inner  # type: ignore[attr-defined]
    return duplicate


def _own_copy(code: CodeType) -> CodeType:
    """torch.compile keeps what it has compiled with the code, but stores parts of it among the globals."""
    constants = tuple(_own_copy(value) if isinstance(value, CodeType) else value for value in code.co_consts)
    return code.replace(co_consts=constants)
