"""Tests of INT4 quantization and its stored format."""
