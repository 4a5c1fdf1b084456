"""Reads users' own files: text, conversations, arrays, labels and lists of words. No JAX."""
