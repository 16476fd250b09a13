"""Builds the native libraries: settings and toolchain -> ninja file -> flash_ext/_native/."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class BuildError(Exception):
    """A failure whose message tells the user what to do."""
