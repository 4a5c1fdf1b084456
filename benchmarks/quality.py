"""Held-out FVU after 1M tokens, and the wall time to reach what SAELens reaches at its best setting."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import Prepared, Shape, trained
from bsf_jax.config import load_config
from bsf_jax.training import train

TOKENS = 1_000_000
SIZES = {"G": 1024, "b": 4, "k": 16}
SAE_SIZES = {"G": 4096, "b": 1, "k": 64}
SAE_SETTINGS = ["1024:2e-3", "1024:4e-3"]
SAELENS_SETTINGS = ["2048:5e-3", "2048:1e-2", "2048:2e-2"]
BUDGETS = [round(TOKENS * share) for share in (0.25, 0.5, 0.6, 0.7, 0.85, 1.0, 1.4, 2.0)]


def ours(data, tokens, kind="grassmannian"):
    """A whole run with default settings. Its time includes compiling, reading, checkpoints, evaluation and export."""
    shape = SAE_SIZES if kind == "sae" else SIZES
    sizes = {"model.kind": kind, "model.num_blocks": shape["G"], "model.block_size": shape["b"], "model.k": shape["k"]}
    config = load_config("base", {"data.path": data, "train.tokens": tokens, **sizes})
    with tempfile.TemporaryDirectory() as workdir:
        start = time.perf_counter()
        metrics = train(config, workdir).metrics
        seconds = time.perf_counter() - start
    return {
        "run": f"ours, {kind}, defaults",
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
    import torch

    from benchmarks.torch_steps import on_device

    batch_size, rate = int(setting.split(":")[0]), float(setting.split(":")[1])
    shape = Shape(batch_size, prepared.source.width, **SAE_SIZES if is_sae else SIZES)
    trainer, seconds = train_saelens(prepared, shape, TOKENS, rate, is_sae)
    x, error, used = prepared.held_out(), 0.0, False
    with torch.no_grad():
        for rows in on_device(x).split(2048):
            codes = trainer.sae.encode(rows)
            error += (trainer.sae.decode(codes) - rows).square().sum().item()
            used = used | codes.any(0)
    fvu = error / ((x - x.mean(0)) ** 2).sum(dtype=np.float64)
    unused = 1 - used.float().mean().item()
    return {
        "run": f"saelens, B={batch_size}, rate {rate}",
        "tokens": TOKENS,
        "fvu": fvu,
        "unused": unused,
        "seconds": seconds,
    }


def run(arguments):
    for data in filter(None, (arguments.data, arguments.second_data)):
        prepared, rows, label = Prepared(data), [], {"data": Path(data).name}
        for setting in arguments.saelens_settings or SAELENS_SETTINGS:
            rows.append(saelens(prepared, setting))
            yield label | rows[-1]
        best, is_reached = min(rows, key=lambda row: row["fvu"]), False
        for tokens in BUDGETS:
            if not is_reached or tokens == TOKENS:
                row = ours(data, tokens)
                if not is_reached and row["fvu"] <= best["fvu"]:
                    is_reached, row["times sooner"] = True, best["seconds"] / row["seconds"]
                yield label | row


def sae(arguments):
    """Our TopK SAE against SAELens's `topk`."""
    yield ours(arguments.data, TOKENS, "sae")
    prepared = Prepared(arguments.data)
    for setting in arguments.saelens_settings or SAE_SETTINGS:
        yield saelens(prepared, setting, is_sae=True)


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
