"""flash_ext at work on real text. Run each example from the repository root with `python -m`."""
