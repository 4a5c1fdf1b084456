"""Held-out FVU after 1M tokens, and the wall time to reach what SAELens reaches at its best setting."""

import functools
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import GROWTH, Prepared, Shape, trained
from bsf_jax.config import load_config
from bsf_jax.training import train

TOKENS = 1_000_000
SIZES = {"G": 1024, "b": 4, "k": 16}
SAE_SIZES = {"G": 4096, "b": 1, "k": 64}
SAE_SETTINGS = ["1024:2e-3", "1024:4e-3"]
SPARSIFY_SETTINGS = ["1024:2e-3", "1024:5e-3"]
SAELENS_SETTINGS = ["2048:5e-3", "2048:1e-2", "2048:2e-2"]
BUDGETS = (0.4, 0.5, 0.6, 0.7, 0.85, 1.0, 1.4, 2.0)  # our tokens, as shares of the peers'


def ours(data, tokens, kind="grassmannian"):
    """A whole run of `base` with growth. Its time includes compiling, reading, checkpoints, evaluation and export."""
    shape = SAE_SIZES if kind == "sae" else SIZES
    sizes = {"model.kind": kind, "model.num_blocks": shape["G"], "model.block_size": shape["b"], "model.k": shape["k"]}
    config = load_config("base", {"data.path": data, "train.tokens": tokens, **sizes, **GROWTH})
    with tempfile.TemporaryDirectory() as workdir:
        start = time.perf_counter()
        metrics = train(config, workdir).metrics
        seconds = time.perf_counter() - start
    return {
        "run": f"ours, {kind}",
        "tokens": tokens,
        "fvu": metrics["eval_fvu"],
        "unused": metrics["eval_unused"],
        "seconds": seconds,
    }


def train_saelens(prepared, shape, tokens, rate, is_sae, seed=0):
    """Its trainer, and the time spent inside its steps."""
    from benchmarks.step import usable_dtypes
    from benchmarks.torch_steps import on_device, saelens_trainer

    steps, seconds = tokens // shape.B, 0.0
    trainer = saelens_trainer(shape, usable_dtypes("torch")[-1], steps, rate, is_sae, seed)
    for batch in map(on_device, prepared.batches(shape.B, steps)):
        start = time.perf_counter()
        trainer.step(batch).loss.item()
        trainer.n_training_steps += 1
        seconds += time.perf_counter() - start
    return trainer, seconds


def saelens(prepared, setting, is_sae=False):
    batch_size, rate = _parse(setting)
    shape = Shape(batch_size, prepared.source.width, **SAE_SIZES if is_sae else SIZES)
    trainer, seconds = train_saelens(prepared, shape, TOKENS, rate, is_sae)

    def apply(x):
        codes = trainer.sae.encode(x)
        return trainer.sae.decode(codes), codes.any(0).nonzero()[:, 0]

    return _scored(f"saelens, B={batch_size}, rate {rate}", prepared, apply, shape, seconds)


def sparsify(prepared, setting):
    """Its TopK SAE. The time is only that inside its steps."""
    from benchmarks.step import usable_dtypes
    from benchmarks.torch_steps import on_device, sparsify_trainer

    batch_size, rate = _parse(setting)
    shape = Shape(batch_size, prepared.source.width, **SAE_SIZES)
    steps = TOKENS // batch_size
    sae, step = sparsify_trainer(shape, usable_dtypes("torch")[-1], steps, rate)
    seconds = 0.0
    for batch in map(on_device, prepared.batches(batch_size, steps)):
        start = time.perf_counter()
        step(batch)
        seconds += time.perf_counter() - start

    def apply(x):
        output = sae(x)
        return output.sae_out, output.latent_indices[output.latent_acts > 0]

    return _scored(f"sparsify, B={batch_size}, rate {rate}", prepared, apply, shape, seconds)


def _parse(setting):
    batch_size, rate = setting.split(":")
    return int(batch_size), float(rate)


def _scored(name, prepared, apply, shape, seconds):
    """A peer's row. `apply` gives the reconstruction of some tokens, and the latents that they use."""
    import torch

    from benchmarks.torch_steps import on_device

    x = prepared.held_out()
    error = 0.0
    used = set()
    with torch.no_grad():
        for rows in on_device(x).split(2048):
            reconstruction, latents = apply(rows)
            error += (reconstruction - rows).square().sum().item()
            used.update(latents.unique().tolist())
    fvu = float(error / ((x - x.mean(0)) ** 2).sum(dtype=np.float64))
    unused = 1 - len(used) / (shape.G * shape.b)
    return {"run": name, "tokens": TOKENS, "fvu": fvu, "unused": unused, "seconds": seconds}


def _race(data, kind, peer, budgets):
    """Our runs at rising budgets until one reaches the peer's FVU, and our run on as many tokens as the peer had."""
    is_reached = False
    for tokens in (round(TOKENS * share) for share in budgets or BUDGETS):
        if not is_reached or tokens == TOKENS:
            row = ours(data, tokens, kind)
            if not is_reached and row["fvu"] <= peer["fvu"]:
                is_reached = True
                row["times sooner"] = peer["seconds"] / row["seconds"]
            yield row


def _best(rows):
    return min(rows, key=lambda row: row["fvu"])


def run(arguments):
    for data in filter(None, (arguments.data, arguments.second_data)):
        prepared = Prepared(data)
        peers = [saelens(prepared, setting) for setting in arguments.saelens_settings or SAELENS_SETTINGS]
        for row in itertools.chain(peers, _race(data, "grassmannian", _best(peers), arguments.budgets)):
            yield {"data": Path(data).name} | row


def sae(arguments):
    """Our TopK SAE against the faster of SAELens's `topk` and sparsify's, each at its best rate."""
    prepared = Prepared(arguments.data)
    peers = {
        "saelens": (functools.partial(saelens, is_sae=True), arguments.saelens_settings or SAE_SETTINGS),
        "sparsify": (sparsify, SPARSIFY_SETTINGS),
    }
    bests = []
    for name in arguments.only or peers:
        run_peer, settings = peers[name]
        rows = [run_peer(prepared, setting) for setting in settings]
        yield from rows
        bests.append(_best(rows))
    yield from _race(arguments.data, "sae", min(bests, key=lambda row: row["seconds"]), arguments.budgets)


def model_type(arguments):
    """What it costs to run the model in bfloat16: each dictionary is scored on the activations of both types."""
    from bsf_jax import lm
    from bsf_jax.data.harvest import harvest
    from bsf_jax.data.stream import TextStream
    from bsf_jax.encoding.request import Request
    from bsf_jax.evaluation.table import evaluate

    settings = {"model.num_blocks": 512, "model.k": 8, "train.tokens": 4e5, "eval.tokens": 16384}
    for name, layer in (("openai-community/gpt2", 6), ("EleutherAI/pythia-70m-deduped", 3)):
        with tempfile.TemporaryDirectory() as folder:
            stores = {dtype: f"{folder}/{dtype}" for dtype in ("float32", "bfloat16")}
            for dtype, path in stores.items():
                harvest(TextStream(lm.load(name, dtype=dtype), layer, arguments.text, 200_000), path)
            for dtype, seed in (("float32", 0), ("float32", 1), ("bfloat16", 0)):
                dictionary = trained(settings | {"data.path": stores[dtype], "seed": seed})
                row = {"model": name, "trained on": dtype, "seed": seed}
                for scored, path in stores.items():
                    table = evaluate({"it": dictionary}, Request([path]), splice_tokens=0)
                    row[f"FVU on {scored}"] = table["dictionaries"][0]["fvu"]
                yield row
