"""Puts flash_ext into other libraries' models. Those libraries are imported only when they are asked for."""

from importlib.util import find_spec

from .patching import patch
from .report import PatchReport

__all__ = ["PatchReport", "patch", "register"]


def register() -> None:
    """Makes attn_implementation="fext", and its alias "flash_ext", valid in transformers.

    Models that do not ask for it are unchanged. Calling this again does nothing.
    """
    if find_spec("transformers") is None:
        raise ImportError("flash_ext.register() needs transformers: pip install 'transformers>=5.17'")
    from .transformers import registration

    registration.register()
