"""install: gives this package the name flash_attn, in one process."""

import pkgutil
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from . import _stale_answers

VERSION = "2.8.3"  # The release whose interface this is. Callers choose their arguments by it.
_NAME = "flash_attn"


def install() -> None:
    """Makes `import flash_attn` give this package, for the rest of this process. Nothing is written to disk.

    transformers and diffusers may have been imported already. Calling this again does nothing.

    Raises:
        RuntimeError: if another flash_attn has been imported.
    """
    package = import_module(__package__)
    present = sys.modules.get(_NAME)
    if present is not None and present is not package:
        raise RuntimeError(
            f"flash_attn is already imported, as {present!r}, and code may be using it. Call "
            "flash_ext.flash_attn.install() before importing it, or libraries that import it."
        )
    # Under the name alone, Python would load a second copy of each submodule, and its imports would fail.
    for found in pkgutil.walk_packages(package.__path__, f"{__package__}."):
        sys.modules[_NAME + found.name.removeprefix(__package__)] = import_module(found.name)
    sys.modules[_NAME] = package
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)  # First, to hide the metadata of a FlashAttention on disk.
    _stale_answers.refresh(package)


class _Distribution(metadata.Distribution):
    """What importlib.metadata reports. Libraries ask it for the version, and not the module."""

    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\nSummary: Served by flash_ext\n"
        return {"METADATA": fields, "top_level.txt": f"{_NAME}\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


class _Finder:
    @staticmethod
    def find_spec(*_: Any, **__: Any) -> None:
        """It finds no modules: they are all in sys.modules."""

    @staticmethod
    def find_distributions(context: Any = None) -> Iterator[_Distribution]:
        name, path = getattr(context, "name", None), getattr(context, "path", sys.path)
        if path == sys.path and (name or _NAME).lower().replace("-", "_") == _NAME:
            yield _Distribution()
