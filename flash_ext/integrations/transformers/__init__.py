"""The attention backend for Hugging Face transformers."""
