"""Calls that we cannot serve: how they are recognized, and then handed back to PyTorch or refused."""
