"""All that happens before the first step: take the workdirs, open the data, check everything, and restore."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jax.sharding import Mesh
from ml_collections import ConfigDict

from bsf_jax.analysis import Dictionary
from bsf_jax.config import batch_settings, checked, flatten
from bsf_jax.data.inputs import Inputs, open_inputs
from bsf_jax.devices import hosts
from bsf_jax.devices.mesh import make_mesh
from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import TrainedOn
from bsf_jax.formats.paths import PathLike, to_path
from bsf_jax.jobs import sweep
from bsf_jax.jobs.lease import Lease, claim
from bsf_jax.jobs.workdir import OUTPUTS, RECORD, Workdir
from bsf_jax.training import footprint, warm_start
from bsf_jax.training.build import make_trainer, sizes_of
from bsf_jax.training.checkpoints import restore
from bsf_jax.training.cohort import Cohort
from bsf_jax.training.defaults import derive_settings
from bsf_jax.training.evaluate import evaluate_state
from bsf_jax.training.export import Result
from bsf_jax.training.feed import Feed
from bsf_jax.training.peers import shared_earlier
from bsf_jax.training.reuse import shared_reuse
from bsf_jax.training.run import Run

_log = logging.getLogger(__name__)


class _Claim(NamedTuple):
    """A workdir that this job holds, and the config to train in it."""

    config: ConfigDict
    workdir: Workdir
    parent: Dictionary | None  # what a warm start begins from, until it has a checkpoint
    lease: Lease
    resources: contextlib.ExitStack


def start_runs(configs: Mapping[PathLike, ConfigDict], cohort: Cohort) -> tuple[Feed | None, dict[PathLike, Run]]:
    """Returns the data and the runs that have steps to take, or None and no runs. The cohort hears of the others."""
    configs = {key: checked(config) for key, config in configs.items()}
    _check_same_batches(configs.values())
    wanted = {key: (config, to_path(key), cohort.resources[key]) for key, config in configs.items()}
    claims = cohort.map(lambda arguments: _claim_workdir(*arguments), wanted)
    if not claims:
        return None, {}

    first = next(iter(claims.values()))
    num_blocks = math.gcd(*(each.config.model.num_blocks for each in claims.values()))
    mesh = make_mesh(num_blocks, first.config.mesh.data, first.config.mesh.model)
    inputs, reuse = _open_data(list(claims.values()))
    claims = cohort.map(functools.partial(_record_start, inputs, reuse, mesh), claims)
    if not claims:
        return None, {}

    resolved = [each.config for each in claims.values()]
    _check_same_batches(resolved)
    footprint.check_memory(mesh, [sizes_of(config, inputs.training.source.width) for config in resolved])
    feed = Feed(resolved[0], inputs, mesh, cohort.shared_resources)
    runs = cohort.map(functools.partial(_open_run, feed), claims)
    return (feed if runs else None), runs


def _claim_workdir(config: ConfigDict, folder: Path, resources: contextlib.ExitStack) -> _Claim:
    parent = _fill_in_settings(config, Workdir(folder))
    # The first check comes before the claim, so that a wrong config leaves the folder's status as it is.
    hosts.gather(lambda: Workdir(folder).check_config(config))
    lease = resources.enter_context(claim(folder, RECORD, OUTPUTS))
    workdir = Workdir(folder)
    hosts.gather(lambda: workdir.check_config(config))
    return _Claim(config, workdir, parent, lease, resources)


def _fill_in_settings(config: ConfigDict, workdir: Workdir) -> Dictionary | None:
    """Fills in what the config leaves to the run's record, or else to its parent. Returns a parent that it opened."""
    if hosts.on_first(lambda: workdir.is_used):
        config.update_from_flattened_dict(workdir.settings(config))
        return None
    if not config.train.start_from:
        return None
    parent = warm_start.load_parent(config)
    warm_start.inherit(config, parent)
    warm_start.check_fits(config, parent)
    return parent


def _open_data(claims: Sequence[_Claim]) -> tuple[Inputs, int]:
    """Returns the data that the runs share, and its reuse."""
    config = claims[0].config
    runs = [(each.config, each.workdir) for each in claims]
    earlier = hosts.on_first(lambda: shared_earlier(runs))
    parent = claims[0].parent
    inputs = open_inputs(config, earlier, parent.data if parent else None)
    reuse = config.data.reuse
    if not reuse and (model := inputs.training.source.model):
        reuse = hosts.on_first(lambda: shared_reuse(runs, model))
    return inputs, reuse or 1


def _record_start(inputs: Inputs, reuse: int, mesh: Mesh, held: _Claim) -> _Claim | Result:
    """Checks the config against the data, and fills in its derived settings. A finished run gives its result."""
    config = held.config
    workdir = held.workdir
    source = inputs.training.source
    if held.parent:
        warm_start.fit_to_data(config, held.parent, inputs.training)
        checked(config)
    if config.model.block_size > source.width:
        raise BsfError(f"model.block_size={config.model.block_size} is more than the data's width, {source.width}.")
    identity = inputs.identity()
    _check_hosts_agree(flatten(config) | identity)
    hosts.on_first(lambda: sweep.check_same_data(workdir.folder, config, identity))

    context_length = source.site.context_length if source.site else 0
    derived = derive_settings(config, source.width, inputs.training.tokens, reuse, context_length)
    checksums = inputs.checksums()
    chunks = inputs.training.record
    fingerprint = source.site.fingerprint if source.site else ""
    workdir.record = hosts.on_first(lambda: workdir.begin(config, derived, identity, checksums, chunks, fingerprint))
    config.update_from_flattened_dict(derived | workdir.record["derived"])
    if hosts.on_first(lambda: workdir.is_finished):
        return Result.from_summary(workdir, hosts.on_first(lambda: files.read_json(workdir.summary)))

    sizes = sizes_of(config, source.width)
    footprint.check_memory(mesh, [sizes])
    hosts.on_first(lambda: workdir.check_space(footprint.disk_bytes(config, sizes)))
    _record_training_data(workdir, inputs, held.parent)
    return held


def _record_training_data(workdir: Workdir, inputs: Inputs, parent: Dictionary | None) -> None:
    """Saves the hashes by which `bsf eval` recognises this data. Arrays need a pass for that, so it is done once."""
    saved = TrainedOn.read(workdir.folder) if workdir.is_used else None
    if not all(hosts.gather(lambda: saved is not None)) or saved is None:
        saved = warm_start.with_parents_data(inputs.trained_on, parent) if parent else inputs.trained_on
        hosts.on_first(functools.partial(saved.write, workdir.folder))
    inputs.leave_out_copies(saved)


def _open_run(feed: Feed, held: _Claim) -> Run:
    """Returns the run at its newest checkpoint, or else at its start."""
    config = held.config
    trainer = make_trainer(config, feed.inputs.training.source.width, feed.mesh)
    sizes = trainer.sizes
    _log.info(
        f"Training {config.model.kind}, G={sizes.num_blocks}, b={sizes.block_size}, k={sizes.k}, d={sizes.width}: "
        f"{trainer.steps:,} steps of {config.train.batch_size:,} tokens, "
        f"at a peak learning rate of {config.train.learning_rate:.3g}.\n"
        f"Mesh of {feed.mesh.local_devices[0].device_kind}: {dict(feed.mesh.shape)}. Kernels: {trainer.kernels}."
    )
    held_out = feed.inputs.held_out  # read now, so that a fault in it costs no training
    state = restore(held.workdir.checkpoints, trainer.abstract_state())
    if state is not None:
        _log.info(f"Resuming {held.workdir.folder} from step {int(state.step):,}.")
    elif config.train.start_from:
        state = warm_start.warm_state(trainer, held.parent or warm_start.load_parent(config), *feed.sample)
        message = f"Starting from {config.train.start_from}, as a dictionary of kind {config.model.kind}."
        if held_out:
            fvu = evaluate_state(trainer, state, held_out.activations).metrics["eval_fvu"]
            message += f" Before any training, its held-out FVU is {fvu:.4f}."
        _log.info(message)
    else:
        state = trainer.initial_state(*feed.sample)
    return Run(trainer, state, feed.inputs, held_out, held.workdir, held.lease, held.resources)


def _check_same_batches(configs: Iterable[ConfigDict]) -> None:
    first, *others = map(batch_settings, configs)
    for other in others:
        files.refuse_changes(first, other, "Runs that train together must read the same batches.")


def _check_hosts_agree(facts: Mapping[str, object]) -> None:
    first, *others = hosts.gather(lambda: facts)
    for other in others:
        files.refuse_changes(first, other, "The first host and another differ in their config or data.")
