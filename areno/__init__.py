"""Local post-training for language models, on fused Triton kernels."""

__version__ = "0.1.0"
