"""Every op in plain PyTorch. These are the CPU implementations, and share nothing with the kernels."""
