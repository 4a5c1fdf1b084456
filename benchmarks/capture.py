"""Saves any Hugging Face model's residual stream as a `.npy` file, through PyTorch: a second model to measure on."""

import argparse

import numpy as np
import torch
import transformers

from bsf_jax.data.corpus import tokenize
from bsf_jax.formats.text import find_text_files, read_documents
from bsf_jax.formats.windows import ranges

CONTEXT_LENGTH = 128
WINDOWS_PER_PASS = 8


class _LayerReached(Exception):
    pass


def load_truncated(name: str, layer: int):
    """A function from token ids to the residual stream leaving `layer`, which runs nothing after it."""
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    blocks = next(module for module in model.children() if isinstance(module, torch.nn.ModuleList))

    def stop(_module, _inputs, output):
        raise _LayerReached(output[0] if isinstance(output, tuple) else output)

    def residual(token_ids):
        try:
            with torch.inference_mode():
                model(torch.from_numpy(token_ids), use_cache=False)
        except _LayerReached as reached:
            return reached.args[0].numpy()

    blocks[layer].register_forward_hook(stop)
    return residual


def capture(name: str, layer: int, text: list[str], tokens: int, out: str) -> None:
    """The same windows as `bsf harvest` takes, saved as float16."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    corpus = tokenize(read_documents(find_text_files(text)), tokenizer, tokens, CONTEXT_LENGTH)
    residual, edges, pieces = load_truncated(name, layer), corpus.layout.window_edges, []
    for first in range(0, len(edges) - 1, WINDOWS_PER_PASS):
        group = edges[first : first + WINDOWS_PER_PASS + 1]
        lengths = np.diff(group)
        slots = np.repeat(np.arange(len(lengths)), lengths), ranges(np.ones_like(lengths), lengths + 1)
        padded = np.full((len(lengths), CONTEXT_LENGTH), tokenizer.bos_token_id)
        padded[slots] = corpus.token_ids[group[0] : group[-1]]
        pieces.append(residual(padded)[slots].astype(np.float16))
    np.save(out, np.concatenate(pieces))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--layer", type=int, required=True)
    parser.add_argument("--text", nargs="+", required=True)
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--out", required=True)
    arguments = parser.parse_args()
    capture(arguments.model, arguments.layer, arguments.text, arguments.tokens, arguments.out)
