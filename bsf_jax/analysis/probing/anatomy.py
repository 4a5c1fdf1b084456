"""Finds where inside its blocks a two-class probe reads: along each block's main axis, or along the weaker ones."""

from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax.analysis.probing import logistic
from bsf_jax.analysis.probing.features import LinearProbe, predict
from bsf_jax.analysis.probing.latching import LabelledCodes, Tilt, measure_tilt
from bsf_jax.analysis.probing.scores import auroc
from bsf_jax.analysis.probing.splits import LabelledSplit
from bsf_jax.readers.label_words import NEGATIVE, POSITIVE

_MOST_TILTS_COMPARED = 84
_REPORTED_OF_A_TILT = ("claim", "direction", "epsilon", "degrees", "q", "advantage")


def dissect(probe: LinearProbe, train: LabelledSplit, test: LabelledSplit) -> dict[str, Any]:
    """Describes the probe's blocks. Everything is fitted on `train`, and measured on `test`.

    Returns:
        `blocks`: each block's tilt, and how its energy and the probe's weight divide among its principal axes.
        `directions`: the AUROC of a probe on the blocks' main axes alone, and of one on their other axes alone.
        `tilts`, if the raw activations are known: how well the tilts agree with the activations' class difference.
    """
    # A code times its block's stretch is in orthonormal coordinates, where angles and energies have their meaning.
    stretches = train.data.dictionary.stretches[probe.units].astype(np.float64)
    energies, axes = np.linalg.eigh(stretches.mT @ train.blocks.second_moments[probe.units] @ stretches)
    energies = energies[:, ::-1].clip(0)  # the main axis first
    axes = axes[..., ::-1]
    orthonormal_weights = np.einsum("nbc,nc->nb", np.linalg.pinv(stretches), probe.weights)
    weights_by_axis = np.einsum("nbc,nb->nc", axes, orthonormal_weights)

    blocks = []
    for block, weights, block_energies in zip(probe.units, weights_by_axis, energies, strict=True):
        shares = {"weight_by_axis": _shares(weights**2), "energy_by_axis": _shares(block_energies)}
        blocks.append({"block": int(block)} | shares | _tilt_as_json(_tilt(block, train, test)))

    directions = {}
    if axes.shape[2] > 1:
        least_energy = 1e-6 * energies[:, :1] + 1e-300  # an axis may have none
        to_axes = stretches @ axes / np.sqrt(np.maximum(energies, least_energy))[:, None]
        for name, maps in (("dominant", to_axes[..., :1]), ("others", to_axes[..., 1:])):
            refitted = logistic.fit(train.blocks, train.labels == POSITIVE, probe.units, maps)
            directions[name] = auroc(predict([refitted], test.blocks)[:, 0], test.labels == POSITIVE)

    result: dict[str, Any] = {"blocks": blocks, "directions": directions}
    if agreement := _agreement_with_activations(train, test):
        result["tilts"] = agreement
    return result


def _agreement_with_activations(train: LabelledSplit, test: LabelledSplit) -> dict[str, Any] | None:
    """Asks whether the best blocks' tilts are parts of one direction: the difference between the classes' means."""
    is_positive = test.labels == POSITIVE
    is_negative = test.labels == NEGATIVE
    if test.dimensions is None or not is_negative.any():
        return None
    tilts = {}
    (best,) = logistic.choose_by_class_difference(
        train.blocks, train.labels == POSITIVE, [_MOST_TILTS_COMPARED]
    ).values()
    for block in best:
        if tilt := _tilt(block, train, test):
            tilts[block] = tilt
    if not tilts:
        return None

    standardised = test.dimensions.values
    deviations = test.dimensions.deviations
    token_weights = is_positive / is_positive.sum() - is_negative / is_negative.sum()
    difference = token_weights.astype(np.float32) @ standardised * deviations
    subspaces = train.data.dictionary.subspaces[list(tilts)]
    directions = np.einsum("nb,nbd->nd", [tilt.direction for tilt in tilts.values()], subspaces)
    along_difference = directions @ difference
    summed_tilts = np.array([tilt.fitted_size for tilt in tilts.values()]) @ directions
    return {
        "blocks": len(tilts),
        "median_cosine_in_block": float(np.median(along_difference / np.linalg.norm(subspaces @ difference, axis=1))),
        "median_cosine": float(np.median(along_difference) / np.linalg.norm(difference)),
        "assembled_auroc": auroc(standardised @ (summed_tilts * deviations).astype(np.float32), is_positive),
    }


def _tilt(block: int, train: LabelledSplit, test: LabelledSplit) -> Tilt | None:
    def codes_in_spans(split: LabelledSplit) -> LabelledCodes:
        tokens, coordinates = split.blocks.block(block)
        labels = split.labels[tokens]
        in_span = labels >= NEGATIVE
        return coordinates[in_span] @ split.data.dictionary.stretches[block], labels[in_span] == POSITIVE

    return measure_tilt(codes_in_spans(train), codes_in_spans(test))


def _tilt_as_json(tilt: Tilt | None) -> dict[str, Any]:
    if tilt is None:
        return dict.fromkeys(_REPORTED_OF_A_TILT)
    return {name: np.asarray(getattr(tilt, name)).tolist() for name in _REPORTED_OF_A_TILT}


def _shares(values: Float[np.ndarray, " b"]) -> list[float]:
    return (values / (values.sum() or 1)).tolist()
