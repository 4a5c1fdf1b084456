"""Dictionaries from and for other tools, and for the Hugging Face Hub. No JAX."""
