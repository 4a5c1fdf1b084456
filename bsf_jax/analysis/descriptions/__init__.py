"""Describes blocks in words, and scores how interpretable they are."""
