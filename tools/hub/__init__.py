"""Exports flash_ext as a kernel for Hugging Face's `kernels` library. docs/kernels-hub.md describes it."""

from dataclasses import dataclass

NAME = "flash-ext"  # The library allows no underscore here.
PYTHON_NAME = "flash_ext"
VERSION = 1  # The one that transformers asks for.


@dataclass(frozen=True)
class Listing:
    """What the publisher chooses."""

    repo_id: str
    license: str
