"""The ops as PyTorch sees them: their CPU implementations, fakes and autograd formulas."""
