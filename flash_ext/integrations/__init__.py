"""Puts flash_ext into other libraries' models. Those libraries are imported only when they are asked for."""

import warnings
from importlib import import_module
from importlib.util import find_spec

from . import transformers as transformers  # It imports the library only when Int4Cache is asked for.
from .patching import patch
from .report import PatchReport

__all__ = ["PatchReport", "patch", "register"]

_HOSTS = {"transformers": "5.17", "diffusers": "0.43"}


def register() -> None:
    """Adds the attention backend to transformers and to diffusers, whichever are installed.

    Its name is "flash_ext" in both, and in transformers also "fext". Models that do not ask for it are
    unchanged. Calling this again does nothing.
    """
    installed = [host for host in _HOSTS if find_spec(host)]
    if not installed:
        raise ImportError("flash_ext.register() needs transformers or diffusers, and neither is installed")
    for host in installed:
        try:
            import_module(f".{host}.registration", __name__).register()
        except ImportError as error:  # An old or broken copy of one must not block the other.
            advice = f"It needs a working {host}>={_HOSTS[host]}."
            warnings.warn(f"flash_ext is not registered with {host}: {error}. {advice}", stacklevel=2)
