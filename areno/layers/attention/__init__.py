"""Softmax attention in its several forms, and the rope that goes with it."""
