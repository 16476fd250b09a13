"""Builds the native libraries in place, incrementally. docs/building.md lists the settings."""

import argparse
import os
import sys
from pathlib import Path

from . import BuildError
from .driver import build_in_place, compile_sources
from .settings import read_settings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.build", description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, help="only compile these, and print ptxas's report")
    sources = parser.parse_args().sources
    try:
        settings = read_settings(os.environ)
        if sources:
            compile_sources(settings, os.environ, sources)
        else:
            build_in_place(settings, os.environ)
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
