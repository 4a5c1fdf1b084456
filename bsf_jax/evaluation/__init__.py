"""Compares dictionaries on the same tokens. `bsf eval` and `bsf compare` print what it finds."""
