"""What FlashAttention writes in Triton. Here it runs on our kernels, and needs no Triton."""
