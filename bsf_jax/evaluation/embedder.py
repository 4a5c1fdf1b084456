"""Loads a sentence-embedding model, which runs on this machine under PyTorch."""

import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis.descriptions.interpretability import Embed
from bsf_jax.downloads import download
from bsf_jax.errors import BsfError

_FILES = ["config.json", "model.safetensors", "tokenizer*", "special_tokens_map.json", "vocab.txt"]
_TOKENS_IN_A_BATCH = 1024
_MOST_TOKENS = 64


def load_embedder(name: str) -> Embed:
    """Returns a function from texts to vectors of length 1: the mean of a text encoder's last hidden states.

    Args:
        name: A folder, or a repository on the Hugging Face Hub, which is then downloaded. No text is sent anywhere.
    """
    if not importlib.util.find_spec("torch"):
        raise BsfError("A sentence-embedding model needs PyTorch. Install it with `pip install 'bsf-jax[torch]'`.")
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = download(name, _FILES, None, f"The embedding model {name} is no local folder")
    if not (folder / "config.json").exists() or not (folder / "model.safetensors").exists():
        raise BsfError(f"The embedding model {name} must have a config.json and a model.safetensors.")

    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if tokenizer.pad_token is None:
        raise BsfError(f"{name} is not a sentence-embedding model: its tokenizer has no padding token.")
    model = transformers.AutoModel.from_pretrained(folder, trust_remote_code=False, dtype="float32")
    model.requires_grad_(False)

    def embed(texts: Sequence[str]) -> Float[np.ndarray, "n e"]:
        vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
        if not texts:
            return vectors
        tokens = tokenizer(list(texts), truncation=True, max_length=_MOST_TOKENS)
        batches = list(_batches_of_one_length(np.array([len(ids) for ids in tokens["input_ids"]])))
        for places in tqdm(batches, desc="Embedding", unit="batch", delay=2, leave=False):
            chosen = {name: [values[place] for place in places] for name, values in tokens.items()}
            batch = transformers.BatchEncoding(chosen, tensor_type="pt")
            vectors[places] = model(**batch).last_hidden_state.sum(1).numpy()
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def _batches_of_one_length(lengths: Int[np.ndarray, " n"]) -> Iterator[Int[np.ndarray, " batch"]]:
    """Yields the places of the texts in each batch. They have equally many tokens, so no work goes into padding."""
    for length in np.unique(lengths):
        places = np.flatnonzero(lengths == length)
        yield from np.array_split(places, -(-len(places) * length // _TOKENS_IN_A_BATCH))
