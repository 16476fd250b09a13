"""The PEP 517 backend: setuptools, plus the build requirements that this machine turns out to lack."""

import os
import sys

from setuptools.build_meta import *  # noqa: F403

from . import BuildError
from .dependencies import missing_requirements
from .settings import read_settings


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:  # type: ignore[no-redef]
    try:
        return missing_requirements(os.environ, cuda=bool(read_settings(os.environ).archs))
    except BuildError as error:
        sys.exit(f"error: {error}")


get_requires_for_build_editable = get_requires_for_build_wheel  # type: ignore[assignment]
