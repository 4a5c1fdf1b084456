"""Orbax checkpoints of the training state: writing them in the background, and finding the newest sound one."""

import contextlib
import datetime
import json
import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import orbax.checkpoint
import tensorstore
from etils import epath
from jaxtyping import Array, UInt32
from orbax.checkpoint import v1 as ocp

from bsf_jax.devices import hosts
from bsf_jax.errors import BsfError, Damaged, cause_of
from bsf_jax.formats import paths
from bsf_jax.jobs.workdir import complete_steps
from bsf_jax.training.state import TrainState

_log = logging.getLogger(__name__)
_SET_ASIDE = "damaged"
# Releases up to 0.2 gave unfinished checkpoints this suffix.
_CHECKPOINT_NAME = re.compile(r"[1-9]\d*(\.orbax-checkpoint-tmp)?")
_RETRY_SECONDS = (1, 4)
# The fields of the state that have another name in a checkpoint.
_STORED_NAMES = {"second_moment": "power", "candidate_row": "scout", "candidate_worth": "scout_worth"}
# The anchored runs of release 0.2 also saved these arrays. Only the checksum needs them. Each is sharded as another is.
_RETIRED = {"average_frames": "params-frames", "params-loud_axes": "normalization-mean"}
# How TensorStore's messages begin for a file that is wrong, cut short or missing.
_DAMAGE_STATUSES = ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND")


class Checkpoints:
    """Writes a run's checkpoints. `name` tells it from the others that save at the same time."""

    def __init__(self, folder: Path, keep: int, name: str):
        self._folder = folder
        self._saving: Any = None
        context = ocp.Context()
        context.array.saving.use_compression = False  # weights hardly shrink, and it takes cores from training
        context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE  # a mounted bucket cannot rename a folder
        # Replicas may differ in their last bits. The checksum is the first replica's, so that one is saved whole.
        context.array.saving.use_replica_parallel = False
        context.multiprocessing.barrier_sync_key_prefix = name
        hosts.on_first(lambda: _prepare(folder))
        with self._writing():
            self._checkpointer = ocp.training.Checkpointer(
                paths.absolute(folder),
                context=context,
                preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()
        with self._writing():
            self._checkpointer.close()

    def save(self, step: int, state: TrainState) -> None:
        """Starts a checkpoint, and returns once the state is copied off the devices."""
        self.wait()
        arrays = _named_arrays(state)
        tree = {"state": arrays | {"checksum": _checksum(arrays)}}
        with self._writing():
            self._saving = self._checkpointer.save_checkpointables_async(step, tree, force=True)

    def raise_if_failed(self) -> None:
        """Raises the error of a checkpoint that has failed in the background. It does not wait."""
        if self._saving and not self._checkpointer.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        """Returns once the checkpoint that is being written is whole."""
        saving = self._saving
        self._saving = None
        if saving:
            with self._writing():
                saving.result()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:  # a fault of the devices or of another host
            raise
        except Exception as error:  # TensorStore raises ValueError for a full disk, and gcsfs has its own kinds
            cause = "the disk is full" if "No space left" in str(error) else cause_of(error)
            advice = "The earlier ones are whole, and the same command resumes."
            raise OSError(f"Cannot write a checkpoint to {self._folder}: {cause}. {advice}") from error


def _prepare(folder: Path) -> None:
    """Checks that checkpoints can be written, and deletes unfinished ones. Orbax would delete a user's folders too."""
    paths.make_folder(folder)
    if not paths.is_remote(folder):
        _check_locks(folder)
    complete = [str(step) for step in complete_steps(folder)]
    for name in paths.names_in(folder):
        if _CHECKPOINT_NAME.fullmatch(name) and name not in complete:
            _log.info(f"Deleting {folder / name}, a checkpoint that was never finished.")
            paths.remove_folder(folder / name)


def _check_locks(folder: Path) -> None:
    """Refuses a file system without locks. TensorStore, which writes for Orbax, locks a file as it writes it."""
    try:
        files = tensorstore.KvStore.open({"driver": "file", "path": f"{folder.resolve()}/"}).result()
        files[".trial"] = b""
        del files[".trial"]
    except Exception as error:  # its kind follows from the error's number
        if "Failed to lock" not in str(error):
            raise OSError(f"Cannot write to {folder}: {cause_of(error)}") from error
        advice = "Mount it with locks, as Lustre's option `flock` does, or choose another workdir."
        raise BsfError(f"Checkpoints need file locks, and the file system of {folder} has none. {advice}") from error


def restore(folder: Path, like: TrainState) -> TrainState | None:
    """Returns the newest sound state, with the shapes and shardings of `like`, whatever mesh saved it.

    Newer checkpoints that are damaged are set aside. One that cannot be read raises `OSError`, and nothing moves.
    """
    faults: dict[int, str] = {}
    for step in reversed(hosts.on_first(lambda: complete_steps(folder))):
        try:
            state = load_state(folder / str(step), like)
        except Damaged as error:
            faults[step] = str(error)
            continue
        if faults:
            hosts.on_first(lambda: _set_aside(folder, faults))
            _log.warning(f"Going back to step {step:,}, and training the later steps again.")
        return state
    if faults:
        advice = f"There is none to go back to. To start again, move {folder} away."
        raise Damaged("\n".join([*faults.values(), advice]))
    return None


def load_state(checkpoint: Path, like: TrainState) -> TrainState:
    """Reads one checkpoint, on every host. Raises `Damaged` if it is unsound, and `OSError` if it cannot be read."""
    wanted = _named_arrays(like)
    wanted_with_checksum = wanted | {"checksum": wanted["step"].update(dtype=jnp.uint32)}
    found: dict[str, Array] = {}
    hosts.gather(lambda: found.update(_read_with_retries(checkpoint, wanted_with_checksum)))
    if int(found.pop("checksum")) != int(_checksum(found)):
        raise Damaged(f"The checkpoint {checkpoint} is damaged (it fails its checksum).")
    return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])


def _read_with_retries(checkpoint: Path, wanted: dict[str, Any]) -> dict[str, Array]:
    # Damage gets another try too: for a moment, a network file system may hide a file that is there.
    for seconds in _RETRY_SECONDS:
        try:
            return _read(checkpoint, wanted)
        except (Damaged, OSError) as error:
            _log.warning(f"{error} Trying again.")
            time.sleep(seconds)
    return _read(checkpoint, wanted)


def _read(checkpoint: Path, wanted: dict[str, Any]) -> dict[str, Array]:
    # Unlike Orbax's loading functions, a handler has no barriers and counts no operations. So one host may fail or
    # try again by itself, and it does not matter that Orbax knows a host by two different numbers.
    handler = orbax.checkpoint.StandardCheckpointHandler()
    try:
        state = epath.Path(paths.absolute(checkpoint)) / "state"
        stored = handler.metadata(state).tree
        wanted = wanted | {
            name: wanted[like].update(shape=stored[name].shape) for name, like in _RETIRED.items() if name in stored
        }
        return handler.restore(state, args=orbax.checkpoint.args.StandardRestore(wanted))
    except jax.errors.JaxRuntimeError:  # a fault of the devices, such as too little memory
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, some of them bare
        raise _diagnose(checkpoint, error) from error


def _diagnose(checkpoint: Path, error: BaseException) -> Exception:
    """Tells damage from a read that failed. It takes evidence to call a checkpoint damaged."""
    while error.__cause__:
        error = error.__cause__
    is_bad_metadata = isinstance(error, json.JSONDecodeError | UnicodeDecodeError | KeyError | FileNotFoundError)
    if is_bad_metadata or str(error).startswith(_DAMAGE_STATUSES):
        try:
            # Orbax takes a file that it cannot reach for one that is missing.
            for path in paths.files_under(checkpoint):
                paths.read_range(path, 0, 1)
        except OSError as fault:
            error = fault
        else:
            return Damaged(f"The checkpoint {checkpoint} is damaged ({cause_of(error)}).")
    if isinstance(error, ValueError) and re.search("do not match|not compatible", str(error)):  # names, or shapes
        advice = "To go back to the one before, move it out of that folder."
        return BsfError(f"The checkpoint {checkpoint} does not fit this run ({cause_of(error)}). {advice}")
    return OSError(f"Cannot read the checkpoint {checkpoint} ({cause_of(error)}). It is left as it is.")


def _set_aside(folder: Path, faults: dict[int, str]) -> None:
    """Moves damaged checkpoints out of the way of those that the run will write at the same steps."""
    now = datetime.datetime.now(datetime.UTC)
    for step, fault in faults.items():
        destination = folder.parent / _SET_ASIDE / f"{step}-{now:%Y%m%dT%H%M%S}"
        paths.move_folder(folder / str(step), destination)
        _log.warning(f"{fault} It is now in {destination}.")


def _named_arrays(state: TrainState) -> dict[str, Any]:
    """Returns the state's arrays under the names that a checkpoint gives them, so the format depends on no class."""
    named = {}
    for path, array in jax.tree.leaves_with_path(state):
        parts = jax.tree_util.keystr(path, simple=True, separator="-").split("-")
        named["-".join(_STORED_NAMES.get(part, part) for part in parts)] = array
    return named


@jax.jit
def _checksum(arrays: dict[str, Array]) -> UInt32[Array, ""]:
    """Returns the sum of all bits, which wraps around and is the same on any mesh. Orbax does not check its arrays."""
    return jnp.array([jax.lax.bitcast_convert_type(a, jnp.uint32).sum() for a in arrays.values()]).sum()
