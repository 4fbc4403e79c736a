"""Layers of models that have several residual streams."""
