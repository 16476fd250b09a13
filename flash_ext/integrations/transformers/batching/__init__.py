"""Serves transformers' continuous batching."""
