"""The PEP 517 backend: setuptools, plus the build requirements that this machine turns out to lack."""

import os
import sys
from collections.abc import Mapping

from setuptools.build_meta import *  # noqa: F403

from . import BuildError, dependencies
from .settings import read_settings


def missing_requirements(env: Mapping[str, str]) -> list[str]:
    missing = []
    if dependencies.find_torch(env) is None:
        missing.append(dependencies.TORCH_REQUIREMENT)
    if dependencies.find_pybind11(env) is None:
        missing.append(dependencies.PYBIND11_REQUIREMENT)
    if read_settings(env).archs and dependencies.find_cutlass(env) is None:
        missing.append(dependencies.CUTLASS_REQUIREMENT)
    return missing


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:  # type: ignore[no-redef]
    try:
        return missing_requirements(os.environ)
    except BuildError as error:
        sys.exit(f"error: {error}")


get_requires_for_build_editable = get_requires_for_build_wheel  # type: ignore[assignment]
