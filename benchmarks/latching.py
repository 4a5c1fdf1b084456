"""Real dictionaries on tilted claims: their signal to noise, against epsilon rho for a block and q epsilon^2 rho."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np

from benchmarks.common import trained
from bsf_jax.report.drawing import PALETTE, as_png, panels
from bsf_jax.synthetic import Latching

EPSILONS, SHARES = (0.025, 0.05, 0.1, 0.2, 0.4), (0.1, 0.3)
SAE = {"model.kind": "sae", "model.block_size": 1}
DICTIONARIES = {
    "BSF": {"model.num_blocks": 32, "model.block_size": 2, "model.k": 1},
    "SAE with a latent for each feature": SAE | {"model.num_blocks": 32, "model.k": 1},
    "SAE with the BSF's latents": SAE | {"model.num_blocks": 64, "model.k": 2},
}
PICTURE = Path("docs/latching.png")


def signal_to_noise(dictionary, model):
    """Along the best direction of the two dimensions that a kind of claim uses most, fitted on other claims."""
    (x, feature, is_false), found = dataclasses.replace(model, p=1.0).sample(200_000, np.random.default_rng(1)), []
    for claim in range(model.claims):
        codes, y = dictionary.encode(x[feature == claim]), is_false[feature == claim]
        units = np.argsort(-np.bincount(codes.blocks[codes.blocks >= 0]))[: dictionary.k]
        z = np.hstack([(codes.coordinates * (codes.blocks == unit)[..., None]).sum(1) for unit in units])
        (z, other), (y, other_y) = np.array_split(z, 2), np.array_split(y, 2)
        scores = other @ np.linalg.lstsq(z - z.mean(0), y - y.mean())[0]
        spread = np.sqrt((scores[other_y].var() + scores[~other_y].var()) / 2)
        found.append((scores[other_y].mean() - scores[~other_y].mean()) / spread)
    return float(np.median(found))


def run(arguments):
    rows = []
    for q, epsilon in itertools.product(SHARES, EPSILONS):
        model = Latching(epsilon, q)
        data = {"data.path": f"synthetic:latching:epsilon={epsilon}:q={q}", "train.tokens": 5e5}
        measured = {name: signal_to_noise(trained(data | each), model) for name, each in DICTIONARIES.items()}
        rows.append(
            {"q": q, "epsilon": epsilon, "e rho": epsilon * model.rho, "q e^2 rho": q * epsilon**2 * model.rho}
            | measured
        )
        yield rows[-1]
    figure, axes = panels(len(SHARES), 2, 4.6, 3.8)
    for panel, q in zip(axes, SHARES, strict=True):
        lines = {name: [row[name] for row in rows if row["q"] == q] for name in rows[0]}
        panel.loglog(EPSILONS, lines["e rho"], c=PALETTE[0], lw=1, label=r"$\epsilon\rho$")
        panel.loglog(EPSILONS, lines["q e^2 rho"], c=PALETTE[1], lw=1, label=r"$q\epsilon^2\rho$")
        for name, colour, marker in zip(DICTIONARIES, PALETTE, "os^", strict=False):
            panel.loglog(EPSILONS, np.maximum(lines[name], 1e-3), marker, c=colour, label=name)
        panel.set(
            title=f"q = {q}", xlabel=r"$\epsilon$", ylabel="Signal to noise", xticks=EPSILONS, xticklabels=EPSILONS
        )
        panel.minorticks_off()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False, fontsize=8)
    PICTURE.write_bytes(as_png(figure))
