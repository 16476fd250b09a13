"""Benchmarks of flash_ext beside its peers. Run them from the repository root with `python -m benchmarks`.

They use this checkout's flash_ext if it was built in place, and the installed one otherwise.
"""

import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]

if not (_ROOT / "flash_ext" / "_native" / "build_info.json").exists():
    # `python -m` puts the checkout first, where its unbuilt sources would shadow the installed package.
    sys.path.sort(key=lambda entry: Path(entry).resolve() == _ROOT)
