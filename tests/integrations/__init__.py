"""Tests of flash_ext inside the real host libraries."""
