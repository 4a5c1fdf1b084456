"""Shares a list of shards among the hosts of a job, and shows their progress. Harvesting and encoding use it."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from bsf_jax.devices import hosts
from bsf_jax.errors import Cancelled
from bsf_jax.jobs.lease import Lease, claim


@contextlib.contextmanager
def claim_outputs(
    folders: Iterable[Path], header: str, outputs: Sequence[str], check_same: Callable[[], None]
) -> Iterator[list[Lease]]:
    """Claims a job's folders, and yields their leases. `check_same` refuses folders that hold another job's output."""
    hosts.gather(check_same)  # before the claim, which would mark good output as failed
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(claim(folder, header, outputs)) for folder in folders]


def finish_on_all_hosts(do_share: Callable[[], bool], job: str) -> None:
    """Runs `do_share` on every host, and raises `Cancelled` unless each of them returns True."""
    if not all(hosts.gather(do_share)):
        raise Cancelled(f"{job} was cancelled. The same command resumes it.")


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
