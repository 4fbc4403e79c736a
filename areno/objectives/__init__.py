"""What a run minimises. Each method is one `Objective`, and all of them go through the same loop.

This module imports no torch, so that the rewards can be checked without it.
"""
