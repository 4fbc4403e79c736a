"""Triton kernels for mHC. Each file holds kernels and the functions that launch them, on contiguous tensors."""
