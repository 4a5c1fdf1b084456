"""Loads a sentence-embedding model, which runs on this machine under PyTorch."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from bsf_jax.analysis.interpretability import Embed
from bsf_jax.downloads import download
from bsf_jax.errors import BsfError

_FILES = ["config.json", "model.safetensors", "tokenizer*", "special_tokens_map.json", "vocab.txt"]
_BATCH_SIZE = 64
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

    def embed_batch(texts: list[str]) -> Float[np.ndarray, "n e"]:
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=_MOST_TOKENS, return_tensors="pt")
        sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1).numpy()
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(texts: Sequence[str]) -> Float[np.ndarray, "n e"]:
        order = np.argsort([len(text) for text in texts])  # texts of about one length need little padding
        vectors = np.empty((len(texts), model.config.hidden_size), np.float32)
        for start in tqdm(range(0, len(texts), _BATCH_SIZE), desc="Embedding", unit="batch", delay=2, leave=False):
            places = order[start : start + _BATCH_SIZE]
            vectors[places] = embed_batch([texts[place] for place in places])
        return vectors

    return embed
