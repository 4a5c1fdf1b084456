"""Probes that read a labelled concept from a few units of a dictionary.

A unit is a block, an SAE's latent, or one dimension of the activations. Start reading at `task.py`.
"""
