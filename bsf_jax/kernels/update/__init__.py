"""The frames' optimiser step as one kernel. Its reference is the optax chain in `training/optimizer.py`."""
