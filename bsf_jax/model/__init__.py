"""The dictionary, and the geometry of its frames."""
