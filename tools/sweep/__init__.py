"""Compares every architecture of transformers and diffusers, patched, with eager: python -m tools.sweep

A library takes part through a module `<library>_cases` with two functions: `names()` lists its architectures,
and `build(name)` returns a `Case`. Whatever `build` raises is the reason why that architecture is skipped.
"""

from importlib import import_module
from types import ModuleType

LIBRARIES = ("transformers", "diffusers")


def cases_of(library: str) -> ModuleType:
    return import_module(f".{library}_cases", __name__)
