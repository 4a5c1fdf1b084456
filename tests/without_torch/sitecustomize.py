"""Hides PyTorch from a Python that has this folder on its path."""

import sys

sys.modules["torch"] = None
