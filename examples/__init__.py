"""flash_ext at work on real text. Run each example from the repository root with `python -m`."""

import benchmarks  # noqa: F401  (first, because it decides which copy of flash_ext is imported)
