"""Orbax checkpoints of the training state, written in the background."""

from pathlib import Path
from typing import Any, Self

import jax
from orbax.checkpoint import v1 as ocp

from bsf_jax.errors import BsfError
from bsf_jax.training.state import TrainState


class Checkpoints:
    def __init__(self, folder: Path, keep: int):
        self._folder = folder
        context = ocp.Context()
        context.array.saving.use_compression = False  # weights hardly shrink, and it takes cores from training
        self._checkpointer = ocp.training.Checkpointer(
            folder.resolve(),
            context=context,
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._checkpointer.close()

    def restore(self, like: TrainState) -> TrainState | None:
        """The newest state, with the shapes and shardings of `like`, whatever mesh saved it."""
        latest = self._checkpointer.latest
        if latest is None:
            return None
        wanted = named_arrays(like)
        try:
            found = self._checkpointer.load_checkpointables(latest.step, {"state": wanted})["state"]
        except Exception as error:  # Orbax and TensorStore raise many kinds, some of them bare
            raise BsfError(
                f"The checkpoint {self._folder / str(latest.step)} cannot be read. Move it away to resume from the one "
                f"before. The cause: {str(error).splitlines()[0][:300]}"
            ) from error
        return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the state is copied off the devices."""
        self._checkpointer.save_checkpointables_async(step, {"state": named_arrays(state)}, force=True)


def named_arrays(state: TrainState) -> dict[str, Any]:
    """A flat dictionary: its names are the checkpoint's format, and no class of ours is."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in jax.tree.leaves_with_path(state)
    }
