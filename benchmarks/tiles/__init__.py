"""Tuning the tile shapes of the attention kernels."""
