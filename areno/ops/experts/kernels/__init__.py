"""The kernels behind fused.py."""
