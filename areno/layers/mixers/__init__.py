"""Layers that mix tokens without attention: scans and convolutions."""
