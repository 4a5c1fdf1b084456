"""Uses of a trained dictionary that need a mesh or a language model."""
