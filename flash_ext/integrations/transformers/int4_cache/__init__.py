"""A KV cache in four bits, for transformers."""
