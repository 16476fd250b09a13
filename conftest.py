"""Makes the tests use the installed flash_ext when there is one, and this checkout's otherwise."""

import importlib
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def import_installed_package():
    """The checkout leads sys.path, for tools/ and tests/, and would shadow the package that users get."""
    with_checkout = list(sys.path)
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    try:
        if find_spec("flash_ext"):
            importlib.import_module("flash_ext")
    finally:
        sys.path[:] = with_checkout


def pytest_report_header():
    return f"flash_ext: {find_spec('flash_ext').submodule_search_locations[0]}"


import_installed_package()
