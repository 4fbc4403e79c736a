"""Judging a run: its scores on held-out rows, and the report page."""
