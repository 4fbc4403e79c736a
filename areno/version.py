"""The version of areno, where a module can read it without importing the public names."""

__version__ = "0.1.0"
