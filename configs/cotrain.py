"""For `bsf sweep`: a BSF, and a TopK SAE with as many latents and as many active, on the same batches of GPT-2."""

from typing import Any

from ml_collections import ConfigDict

from bsf_jax.config import load_config


def get_config() -> ConfigDict:
    site = {"data.model": "openai-community/gpt2", "data.layer": 6}
    return load_config("base", site | {"train.tokens": 1_000_000, "checkpoint.snapshots": 6})


def get_sweep() -> list[dict[str, Any]]:
    return [
        {"model.kind": "grassmannian", "model.num_blocks": 2048, "model.block_size": 4, "model.k": 8},
        {"model.kind": "sae", "model.num_blocks": 8192, "model.block_size": 1, "model.k": 32},
    ]
