"""Tests of the norms, RoPE and the gated linear units."""
