"""FlashAttention's operations other than attention."""
