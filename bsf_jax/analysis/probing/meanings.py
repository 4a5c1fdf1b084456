"""What the probes, tasks and columns of a comparison mean, in words for `bsf probe` and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

_PROBES = {
    "group_lasso": "{saved_blocks}{for_each}, chosen by a group lasso. {is_saved}",
    "group_lasso_one_number": "The same blocks, each reduced to the one direction that the probe reads.",
    "direction_aware": "The {blocks} in which the classes' mean codes are furthest apart.",
    "iterative_pruning": "The {blocks} left when the weakest of many are dropped, again and again.",
    "activation_strength": "The {blocks} whose norms differ most between the classes.",
    "block_norms": "Only the norms of the {blocks} that fire most on the class, without their directions.",
    "shared_blocks": "The same {shared_blocks} for all classes, each added for what it explains beyond the others.",
    "lasso_on_norms": "Only the norms of up to {blocks}{for_each}, without their directions.",
    "best_block": "The one block that does best on the training data, read linearly.",
    "best_block_nonlinear": "The same block, read by the nearest training codes. It can follow a curve.",
    "greedy_blocks": "{saved_blocks}, each added for what it explains beyond the others. {is_saved}",
    "greedy_norms": "Only the norms of up to {blocks}, without their directions.",
    "sae_latents": "Up to {units} of the SAE's latents{for_each}, chosen as the saved probe's blocks are.",
    "residual_dimensions": "Up to {units} of the activations' dimensions, chosen as the saved probe's blocks are.",
    "dense": "All dimensions of the activations, with no dictionary.",
    "token_identity": "A control: no activations, only the labels that the same {example} had in the training data.",
    "position": "A control: only the position of the {example} in its text.",
    "shuffled_labels": "A control: the saved probe's method, fitted on shuffled labels. It shows what chance gives.",
}
TOP_TOKENS = "Where the block fires most strongly in the held-out texts."
TILT_COLUMNS = {
    "Tilt": "The angle in degrees between the two classes' mean codes in the block. Noise gives about 0. "
    "It is empty if the block fires on under 10 examples of a class.",
    "Positive": "Of the labelled test examples on which the block fires, the share that are positive.",
    "Advantage": "How many times more signal to noise the block is predicted to have than an SAE's latent that "
    "absorbs the tilt: 1 / (Positive * tan(Tilt)).",
    "Weight, Energy": "How the probe's weight and the block's energy divide among the block's principal axes, "
    "main axis first.",
    "Top tokens": TOP_TOKENS,
}


def probe_meanings(comparison: Mapping[str, Any]) -> dict[str, str]:
    """Returns what each of a comparison's probes reads."""
    units = comparison["units"]
    example = example_noun(comparison)
    saved_counts = _blocks_of_saved_probes(comparison)
    is_saved = "This is the probe that --out saves."
    if min(saved_counts) < units:
        is_saved = f"It may read {units}, but no other block adds anything. {is_saved}"
    words = {
        "units": units,
        "blocks": _blocks([units]),
        "saved_blocks": _blocks(saved_counts),
        "shared_blocks": _blocks([len(comparison.get("shared_blocks", ()))]),
        "is_saved": is_saved,
        "for_each": " for each class" if comparison.get("kind") == "many_classes" else "",
        "example": example,
    }
    meanings = {name: sentence.format(**words) for name, sentence in _PROBES.items()}
    if comparison.get("pooled"):
        meanings["position"] = "A control: only the position of the last token, which for a whole text is its length."
        meanings["dense"] = f"All dimensions of the {example}'s mean activation, with no dictionary."
    return {name: meanings[name] for name in comparison.get("r2") or comparison["auroc"]}


def task_title(comparison: Mapping[str, Any], task: str) -> str:
    """Returns what a task of two classes tells apart, such as "'plural' against 'singular'"."""
    positive = comparison.get("positive", "not supported")
    if task == "all_tokens" and ("claims_only" in comparison["tasks"] or not comparison.get("negative")):
        return f"{positive!r} against all other {example_noun(comparison)}s"
    return f"{positive!r} against {comparison.get('negative', 'supported')!r}"


def example_noun(comparison: Mapping[str, Any]) -> str:
    """Returns what one example is: a "token", a "span" or a "text"."""
    if not comparison.get("pooled"):
        return "token"
    return "span" if comparison["labels"]["has_spans"] else "text"


def _blocks_of_saved_probes(comparison: Mapping[str, Any]) -> list[int]:
    """Returns how many blocks the saved probe reads for each task, or for each class."""
    parts = comparison["tasks"].values() if "tasks" in comparison else comparison.get("by_class", [comparison])
    return [len(part["probe"]["units"]) for part in parts]


def _blocks(counts: Sequence[int]) -> str:
    if min(counts) < max(counts):
        return f"{min(counts)} to {max(counts)} blocks"
    return "1 block" if counts[0] == 1 else f"{counts[0]} blocks"
