"""What changes over a run: the learning rate, the rule of selection, and how much of the dictionary takes part."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from bsf_jax.model.selection import FULLY_GROWN, Growth


def rate_share(step: Int[Array, ""], steps: int, warm_up_share: float) -> Float[Array, ""]:
    """Returns the share of the peak rate at a step: a straight line up, and one down. No step has a rate of 0."""
    warm_up = max(1, round(warm_up_share * steps))
    return jnp.minimum((step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))


def steps_by_kind(config: ConfigDict) -> dict[str, int]:
    """Returns the kinds whose rules of selection a run follows, in order, with the number of steps of each.

    Anchors tie each block to one feature. The rest of the run lets the blocks settle under the rule that is exported.
    """
    steps = config.train.tokens // config.train.batch_size
    anchored_steps = int(config.train.anchored_until * steps)
    if anchored_steps and config.model.kind == "grassmannian" and not config.model.adaptive:
        return {"anchored": anchored_steps, "grassmannian": steps - anchored_steps}
    return {config.model.kind: steps}


def kind_at(config: ConfigDict, step: int) -> str:
    """Returns the kind that takes a step, and that the dictionary has after it. Steps are counted from 1."""
    first_kind, its_steps = next(iter(steps_by_kind(config).items()))
    return first_kind if step <= its_steps else config.model.kind


def growth(step: Int[Array, ""], growing_steps: float, k: int) -> Growth:
    """Returns how much of the dictionary takes part. It starts with one active block, chosen by its first row alone.

    From a full start, the rows of a block settle on unrelated features, and never part again. This way the first row
    finds a feature, and the others learn what varies along with it.
    """
    if not growing_steps:
        return FULLY_GROWN
    grown = jnp.minimum(1, (step + 1) / max(1, growing_steps))
    more_slots = (k - 1) * jnp.minimum(1, 2 * grown) ** 2
    return Growth(later_rows=grown, slots=1 + more_slots.astype(jnp.int32))
