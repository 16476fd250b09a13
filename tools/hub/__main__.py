"""Writes a kernel-builder project, with a build in it that the `kernels` library loads."""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

from ..build import BuildError
from ..build.settings import read_settings
from . import Listing
from .manifest import validate
from .project import write_project
from .variants import add_variants


def export(target: Path, listing: Listing, build: bool) -> None:
    """`target` appears whole or not at all."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", listing.repo_id):
        raise BuildError(f"--repo-id is {listing.repo_id!r}; use the form owner/name")
    if "flash" in listing.repo_id:
        raise BuildError(
            f"--repo-id is {listing.repo_id!r}; use one without 'flash', which transformers takes to mean "
            "FlashAttention itself"
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BuildError(f"{target} exists and is not an empty directory; remove it, or name another")
    settings = read_settings(os.environ) if build else None

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        project = Path(scratch) / "project"
        write_project(project, listing)
        print(validate(project), flush=True)
        variants = add_variants(project, listing, settings, os.environ) if settings else []
        project.replace(target)
    print(f"Wrote {target}", *(f"  build/{variant}" for variant in variants), sep="\n")
    if variants:
        print(f"To load it as {listing.repo_id}, set LOCAL_KERNELS={listing.repo_id}={target}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.hub", description=__doc__)
    parser.add_argument("directory", type=Path, help="a new or empty directory")
    parser.add_argument("--repo-id", default="local/fext", help="where kernel-builder would upload it")
    parser.add_argument("--license", default="BSD-3-Clause", help="the licence that its metadata names")
    parser.add_argument("--no-build", action="store_true", help="write the project alone, with no compiler")
    arguments = parser.parse_args()
    listing = Listing(arguments.repo_id, arguments.license)
    try:
        export(arguments.directory.resolve(), listing, not arguments.no_build)
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
