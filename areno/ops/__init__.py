"""Fused operations on tensors, each with a PyTorch reference and Triton kernels."""
