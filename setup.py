"""Packs the libraries that tools/build makes. The metadata is in pyproject.toml."""

import contextlib
import os
import shutil
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from tools.build import BuildError
from tools.build.driver import NATIVE_DIR, build_in_place, summary
from tools.build.settings import read_settings


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildAfresh(build):
    """setuptools keeps its staging directory, and would pack files left there by an earlier build."""

    def run(self) -> None:
        shutil.rmtree(Path(self.build_lib, "flash_ext"), ignore_errors=True)
        super().run()


class BuildNative(build_ext):
    """Builds in place first, so the checkout, which Python prefers when started there, works too."""

    def run(self) -> None:
        try:
            settings = read_settings(os.environ)
            products = build_in_place(settings, os.environ)
        except BuildError as error:
            raise CompileError(str(error)) from None
        if not self.inplace:
            destination = Path(self.build_lib, NATIVE_DIR)
            destination.mkdir(parents=True, exist_ok=True)
            for product in products:
                shutil.copy2(product, destination)
        if not settings.archs:
            # pip hides the output of a build that succeeds, and this must be seen.
            with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
                print(f"\n{summary(settings)}", file=terminal)


setup(
    license="BSD-3-Clause",
    license_files=["LICENSE", "NOTICE"],
    distclass=NativeDistribution,
    cmdclass={"build": BuildAfresh, "build_ext": BuildNative},
)
