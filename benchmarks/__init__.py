"""Benchmarks of flash_ext beside its peers. Run them from the repository root with `python -m`."""
