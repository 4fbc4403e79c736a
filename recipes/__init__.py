"""The bundled recipes and their data."""
