"""Several devices: starting their processes, what those tell each other, and how they share a model."""
