"""Probes for a labelled concept on a few units, and how the concept sits inside their blocks."""
