"""A harvest of a large model with random weights, against the device's matmul rate and against transformers."""

import functools
import gc
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.common import median_seconds

_IN_MEMORY = "/dev/shm"  # so that the disk's speed plays no part


def run(arguments):
    import torch

    from benchmarks import random_models

    names = ["toy"] if arguments.toy else arguments.only or ["Llama 3.1 8B", "Qwen3.5 27B"]
    contexts = [128] if arguments.toy else [128, 1024]
    tokens = 2**13 if arguments.toy else 2**18
    peak = _matmul_rate(256 if arguments.toy else 8192)
    for name in names:
        with tempfile.TemporaryDirectory(dir=_IN_MEMORY) as folder:
            text = random_models.save_text(Path(folder, "text.jsonl"), tokens)
            model = random_models.save_model(name, Path(folder, "model"))
            theirs = {context: _transformers_rate(model, context, tokens // 16) for context in contexts}
            del model
            gc.collect()
            torch.cuda.empty_cache()
            for context, ours, operations in _harvest_rates(Path(folder), text, tokens, contexts):
                yield {
                    "model": name,
                    "context": context,
                    "ours (tokens/s)": ours,
                    "transformers (tokens/s)": theirs[context],
                    "ours / transformers": ours / theirs[context],
                    "matmul (TFLOP/s)": peak / 1e12,
                    "share of the matmul's rate": ours * operations / peak,
                }


def _matmul_rate(size):
    """Operations a second in bfloat16, over a second or more, so that the clock has settled as it does in a harvest."""
    left, right = jax.random.normal(jax.random.key(0), (2, size, size), jnp.bfloat16)
    matmul, repeats = jax.jit(jnp.matmul), 20
    seconds = median_seconds(lambda _: jax.block_until_ready([matmul(left, right) for _ in range(repeats)]), budget=1)
    return repeats * 2 * size**3 / seconds


def _transformers_rate(model, context, positions):
    """Its forward pass alone, on full windows that are already on the device. Nothing is copied back."""
    import torch

    token_ids = torch.randint(model.config.vocab_size, (positions // context, context), device=model.device)

    def forward(_):
        with torch.inference_mode():
            model.model(token_ids, use_cache=False).last_hidden_state[0, 0, 0].item()

    return len(token_ids) * (context - 1) / median_seconds(forward, budget=0.5, at_least=2)


def _harvest_rates(folder, text, tokens, contexts):
    """Whole harvests of the last layer, once the weights are loaded and the passes compiled."""
    from bsf_jax import lm
    from bsf_jax.data.harvest import harvest
    from bsf_jax.data.stream import TextStream

    def harvest_once(stream, _):
        with tempfile.TemporaryDirectory(dir=folder) as out:
            harvest(stream, out)

    model = lm.load(folder / "model", dtype="auto", backend="jax")
    layer = model.num_layers - 1
    for context in contexts:
        stream = TextStream(model, layer, [text], tokens, context)
        seconds = median_seconds(functools.partial(harvest_once, stream), budget=0, at_least=1)
        yield context, stream.contents.tokens / seconds, model.cost(layer, 1)[1]
