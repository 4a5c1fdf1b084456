"""Applies a dictionary to data on the devices, and writes the codes."""
