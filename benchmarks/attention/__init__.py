"""Attention beside cuDNN, FlashAttention-2 and FlashAttention-3."""
