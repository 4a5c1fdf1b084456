"""Measures a whole dictionary: how well it reconstructs, and how its blocks relate."""
