"""Tests of the attention functions."""
