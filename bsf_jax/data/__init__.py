"""From documents to token windows to batches of activations."""
