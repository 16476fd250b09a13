"""Whole models with random weights, patched and not."""
