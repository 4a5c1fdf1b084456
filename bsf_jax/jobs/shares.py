"""A job that is a list of shards, of which each host takes a share."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from bsf_jax import hosts
from bsf_jax.jobs.lease import Lease


def work_through(
    work: Callable[[int], None],
    left: list[int],
    tokens: Int[np.ndarray, " shards"],
    leases: Sequence[Lease],
    doing: str,
) -> bool:
    """Returns whether this host did its whole share. For progress, the others are taken to keep pace with it."""

    def report(**progress: float) -> None:
        for lease in leases:
            lease.report(**progress)

    mine = hosts.my_share(left)
    total = int(tokens.sum())
    remaining = int(tokens[left].sum())
    started = time.monotonic()
    report(step=len(tokens) - len(left) * bool(mine), steps=len(tokens))
    with tqdm(total=total, initial=total - remaining, desc=doing, unit="tok", unit_scale=True) as bar:
        for done, shard in enumerate(mine, start=1):
            if any(lease.is_cancelled for lease in leases):
                return False
            work(shard)
            share, seconds = done / len(mine), time.monotonic() - started
            bar.update(total - round((1 - share) * remaining) - bar.n)
            report(
                step=len(tokens) - round((1 - share) * len(left)),
                tokens_per_second=share * remaining / seconds,
                seconds_left=seconds * (1 - share) / share,
            )
    return True
