"""Finds the blocks that hold a shape, such as the ring of months."""
