"""Where in the chosen blocks a probe's signal lies."""

from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax.analysis.dictionary import Dictionary
from bsf_jax.analysis.probing.auroc import auroc
from bsf_jax.analysis.probing.fitting import Fitted, by_class_difference, fit
from bsf_jax.analysis.probing.latching import Tilt, measure_tilt
from bsf_jax.analysis.probing.sides import Side

_TILTED_BLOCKS = 84


def dissect(dictionary: Dictionary, probe: Fitted, train: Side, test: Side) -> dict[str, Any]:
    """Everything is fitted on `train`, and measured on `test`."""
    stretches = dictionary.stretches[probe.units].astype(np.float64)
    energies, axes = np.linalg.eigh(stretches.mT @ train.blocks.second_moments[probe.units] @ stretches)
    energies, axes = energies[:, ::-1].clip(0), axes[..., ::-1]
    weights = np.einsum("nbc,nb->nc", axes, np.einsum("nbc,nc->nb", np.linalg.pinv(stretches), probe.weights)) ** 2
    maps = stretches @ axes / np.sqrt(np.maximum(energies, 1e-6 * energies[:, :1] + 1e-300))[:, None]
    parts = {"dominant": maps[..., :1], "others": maps[..., 1:]} if maps.shape[2] > 1 else {}
    blocks = [
        {"block": int(block), "weight_by_axis": _shares(weight), "energy_by_axis": _shares(energy)}
        | _summary(_tilt(dictionary, block, train, test))
        for block, weight, energy in zip(probe.units, weights, energies, strict=True)
    ]
    by_part = {
        name: auroc(fit(train.blocks, train.y, probe.units, part).scores(test.blocks), test.y)
        for name, part in parts.items()
    }
    return {"blocks": blocks, "directions": by_part} | _against_the_residual(dictionary, train, test)


def _against_the_residual(dictionary: Dictionary, train: Side, test: Side) -> dict[str, Any]:
    """Whether the most telling blocks' tilts are parts of one direction of the residual stream."""
    if train.x is None or test.x is None or not (test.is_claim & ~test.y).any():
        return {}
    found = {
        block: _tilt(dictionary, block, train, test)
        for block in by_class_difference(train.blocks, train.y)[:_TILTED_BLOCKS]
    }
    tilts = {block: tilt for block, tilt in found.items() if tilt}
    if not tilts:
        return {}
    is_true = test.is_claim & ~test.y
    difference = (test.y / test.y.sum() - is_true / is_true.sum()).astype(np.float32) @ test.x * test.spreads
    subspaces = dictionary.subspaces[list(tilts)]
    leans = np.einsum("nb,nbd->nd", [tilt.direction for tilt in tilts.values()], subspaces)
    assembled = np.array([tilt.fitted_size for tilt in tilts.values()]) @ leans
    along = leans @ difference
    return {
        "tilts": {
            "blocks": len(tilts),
            "median_cosine_in_block": float(np.median(along / np.linalg.norm(subspaces @ difference, axis=1))),
            "median_cosine": float(np.median(along) / np.linalg.norm(difference)),
            "assembled_auroc": auroc(test.x @ (assembled * test.spreads).astype(np.float32), test.y),
        }
    }


def _tilt(dictionary: Dictionary, block: int, *sides: Side) -> Tilt | None:
    halves = []
    for side in sides:
        rows, codes = side.blocks.block(block)
        is_claim = side.is_claim[rows]
        halves.append((codes[is_claim] @ dictionary.stretches[block], side.y[rows][is_claim]))
    return measure_tilt(*halves)


def _summary(tilt: Tilt | None) -> dict[str, Any]:
    names = "claim", "direction", "epsilon", "degrees", "q", "advantage"
    return {name: np.asarray(getattr(tilt, name, None)).tolist() for name in names}


def _shares(values: Float[np.ndarray, " b"]) -> list[float]:
    return (values / max(values.sum(), 1e-300)).tolist()
