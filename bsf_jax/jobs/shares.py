"""Shares a list of shards among the hosts of a job, and shows their progress. Harvesting and encoding use it."""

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
    """Does this host's share of the shards. Returns False if the job was cancelled first.

    The progress shown is the whole job's, on the assumption that the other hosts go at this one's pace.

    Args:
        work: Computes and writes the shard with a given index.
        left: The indices of the shards that no host has written yet.
        tokens: The number of tokens in every shard, written or not.
        leases: Those of the folders that the job writes to.
        doing: The label of the progress bar.
    """

    def report(**progress: float) -> None:
        for lease in leases:
            lease.report(**progress)

    mine = hosts.my_share(left)
    num_shards = len(tokens)
    total = int(tokens.sum())
    tokens_to_do = int(tokens[left].sum())
    started = time.monotonic()
    report(step=num_shards - len(left) if mine else num_shards, steps=num_shards)
    with tqdm(total=total, initial=total - tokens_to_do, desc=doing, unit="tok", unit_scale=True) as bar:
        for done, shard in enumerate(mine, start=1):
            if any(lease.is_cancelled for lease in leases):
                return False
            work(shard)
            seconds = time.monotonic() - started
            share_done = done / len(mine)
            share_left = 1 - share_done
            tokens_done = total - round(share_left * tokens_to_do)
            bar.update(tokens_done - bar.n)
            report(
                step=num_shards - round(share_left * len(left)),
                tokens_per_second=share_done * tokens_to_do / seconds,
                seconds_left=seconds * share_left / share_done,
            )
    return True
