"""Writes a dictionary as a folder to publish, with a model card. Start with `folder.py`."""
