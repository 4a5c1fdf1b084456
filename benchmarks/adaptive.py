"""Adaptive blocks against fixed ones and SAELens, with as many dimensions in all. Each row is a mean over seeds."""

import dataclasses
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import Prepared, Shape, trained
from benchmarks.quality import train_saelens
from bsf_jax import synthetic
from bsf_jax.analysis import FAMILIES, load_codes, load_dictionary
from bsf_jax.analysis.manifolds.families import find_family
from bsf_jax.analysis.manifolds.search import principal_axes
from bsf_jax.analysis.measures.quality import Tally
from bsf_jax.data.sources import whole
from bsf_jax.encoding.encoder import MeshEncoder
from bsf_jax.encoding.write import write_codes
from bsf_jax.synthetic.scores import is_recovered, r_squared

SEEDS = 0, 1, 2


def ours(data, tokens, total, size, k, is_adaptive=False, config="base"):
    shape = {"model.num_blocks": total * (1 + is_adaptive) // size, "model.block_size": size, "model.k": k}
    settings = shape | {"model.adaptive": is_adaptive, "data.path": data, "train.tokens": tokens}
    name = f"{'adaptive, up to' if is_adaptive else 'fixed'} b={size}, k={k}"
    return name, lambda seed: trained(settings | {"seed": seed}, config)


def theirs(data, tokens, total, size, k, rate):
    def train(seed):
        prepared = Prepared(data)
        shape = Shape(512, prepared.source.width, total // size, size, k)
        with tempfile.TemporaryDirectory() as folder:
            train_saelens(prepared, shape, int(tokens), rate, size == 1, seed)[0].sae.save_inference_model(folder)
            read = load_dictionary(Path(folder))
        # It was trained on normalised activations.
        mean = prepared.normalization.undo(read.normalization.mean)
        return dataclasses.replace(read, normalization=prepared.normalization._replace(mean=mean))

    return f"SAELens {'topk' if size == 1 else f'topk_bsf b={size}'}, k={k}", train


def over_seeds(contenders, measure):
    for name, train in contenders:
        rows = []
        for seed in SEEDS:
            start, dictionary = time.perf_counter(), train(seed)
            rows.append({"seconds": time.perf_counter() - start} | measure(dictionary))
        yield {"dictionary": name} | {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def factors(arguments):
    for name, tokens, total, largest, sizes in (
        ("subspaces", 3e5, 288, 6, (3, 6)),
        ("manifolds", 6e5, 512, 4, (2, 3, 4)),
    ):
        model, common = synthetic.parse(data := f"synthetic:{name}"), (f"synthetic:{name}", tokens, total)
        sample = model.sample(20000, np.random.default_rng(1))

        def measure(dictionary, model=model, sample=sample):
            fit = r_squared(sample, dictionary.encode(sample.x)).mean()
            return {"recovered": is_recovered(model.frames, dictionary.subspaces).mean(), "R^2": fit}

        contenders = {
            "adaptive": [ours(*common, largest, 4, True)],
            "fixed": [ours(*common, size, 4) for size in sizes],
            "saelens": [theirs(*common, largest, 4, 1e-2), theirs(*common, 1, round(4 * model.sizes.mean()), 1e-2)],
        }
        for group in arguments.only or contenders:
            yield from ({"data": data} | row for row in over_seeds(contenders[group], measure))


def real(arguments):
    prepared, common = Prepared(arguments.data), (arguments.data, 5e5, 4096)
    held_out = prepared.normalization.undo(prepared.held_out())
    with tempfile.TemporaryDirectory() as folder:  # any codes will do, to find the months by
        write_codes(ours(arguments.data, 1e3, 1, 1, 1)[1](0), whole(prepared.source), folder)
        encoded = load_codes(folder)
    found = find_family(encoded, FAMILIES["months"])
    months = encoded.residuals(found.rows)
    plane = principal_axes(np.stack([months[found.members == month].mean(0) for month in range(12)]))[:2]

    def measure(dictionary):
        encoder, tally = MeshEncoder(dictionary), Tally(dictionary)
        codes = encoder(held_out)
        tally.add(held_out, codes)
        blocks, metrics = encoder(months).blocks, tally.metrics()
        is_month = np.bincount(blocks[blocks >= 0], minlength=len(dictionary.frames)) >= 0.9 * len(months)
        share = (((dictionary.subspaces @ plane.T) ** 2).sum((1, 2)) / 2 * is_month).max()
        return {key: metrics[key] for key in ("fvu", "active_latents", "description_bits", "dead")} | {
            "month plane": share
        }

    contenders = {
        "adaptive": [ours(*common, 4, 8, True, "gpt2")],
        "fixed": [ours(*common, size, 8, False, "gpt2") for size in (1, 2, 4, 8)],
        "saelens": [theirs(*common, 4, 8, 1e-2), theirs(*common, 1, 32, 3e-3)],
    }
    for name in arguments.only or contenders:
        yield from over_seeds(contenders[name], measure)
