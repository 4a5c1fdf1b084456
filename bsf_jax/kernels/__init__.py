"""The hot operations. Each has a plain reference and a file per back end, and `choice` picks among them."""
