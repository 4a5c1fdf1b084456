"""Dictionaries from and for other tools, and from the Hugging Face Hub. Start with `tools.py`. No JAX."""
