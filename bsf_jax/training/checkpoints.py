"""Orbax checkpoints of the training state, written in the background."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32
from orbax.checkpoint import v1 as ocp

from bsf_jax import hosts
from bsf_jax.errors import BsfError, cause_of
from bsf_jax.formats import paths
from bsf_jax.training.state import TrainState

_log = logging.getLogger(__name__)


class Checkpoints:
    """`name` tells it from the others that save at the same time."""

    def __init__(self, folder: Path, keep: int, name: str):
        self._folder = folder if paths.is_remote(folder) else folder.resolve()
        self._saving: Any = None
        context = ocp.Context()
        context.array.saving.use_compression = False  # weights hardly shrink, and it takes cores from training
        context.multiprocessing.barrier_sync_key_prefix = name
        self._checkpointer = ocp.training.Checkpointer(
            self._folder,
            context=context,
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()
        with self._writing():
            self._checkpointer.close()

    def restore(self, like: TrainState) -> TrainState | None:
        """The newest state that is sound, with the shapes and shardings of `like`, whatever mesh saved it."""
        faults: dict[int, str] = {}
        for step in hosts.on_first(lambda: [checkpoint.step for checkpoint in self._checkpointer.checkpoints])[::-1]:
            try:
                state = load_state(self._folder / str(step), like)
            except BsfError as error:
                faults[step] = f"The checkpoint {self._folder / str(step)} is damaged ({error})."
                continue
            for damaged, fault in faults.items():
                _log.warning(f"{fault} Going back to step {step:,}, and training those steps again.")
                self._checkpointer.delete(damaged)
            return state
        if faults:
            advice = f"There is none to go back to. To start again, move {self._folder} away."
            raise BsfError("\n".join([*faults.values(), advice]))
        return None

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the state is copied off the devices."""
        self.wait()
        arrays = _named_arrays(state)
        tree = {"state": arrays | {"checksum": _checksum(arrays)}}
        with self._writing():
            self._saving = self._checkpointer.save_checkpointables_async(step, tree, force=True)

    def raise_if_failed(self) -> None:
        if self._saving and not self._checkpointer.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            with self._writing():
                saving.result()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises ValueError for a full disk
            cause = "the disk is full" if "No space left" in str(error) else cause_of(error)
            advice = "The earlier ones are whole, and the same command resumes."
            raise OSError(f"Cannot write a checkpoint to {self._folder}: {cause}. {advice}") from error


def load_state(folder: Path, like: TrainState) -> TrainState:
    wanted, found = _named_arrays(like), {}
    # Each host reads with no barrier of Orbax's, at which the others would wait for ever if it failed.
    alone = ocp.Context()
    alone.multiprocessing.active_processes = {jax.process_index()}
    alone.multiprocessing.primary_host = jax.process_index()

    def read() -> None:
        tree = {"state": wanted | {"checksum": wanted["step"].update(dtype=jnp.uint32)}}
        try:
            with alone:
                found.update(
                    ocp.load_checkpointables(folder if paths.is_remote(folder) else folder.resolve(), tree)["state"]
                )
        except Exception as error:  # Orbax and TensorStore raise many kinds, some of them bare
            raise BsfError(cause_of(error)) from error

    hosts.gather(read)
    if int(found.pop("checksum")) != int(_checksum(found)):
        raise BsfError("it fails its checksum")
    return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])


def _named_arrays(state: TrainState) -> dict[str, Any]:
    """A flat dictionary: its names are the checkpoint's format, and no class of ours is."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in jax.tree.leaves_with_path(state)
    }


@jax.jit
def _checksum(arrays: dict[str, Array]) -> UInt32[Array, ""]:
    """Orbax does not notice changed bytes in an array. A sum that wraps around is the same on any mesh."""
    return jnp.array([jax.lax.bitcast_convert_type(a, jnp.uint32).sum() for a in arrays.values()]).sum()
