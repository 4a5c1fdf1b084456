"""Runs the language model over labelled texts, to make the examples that probes are fitted on or score."""
