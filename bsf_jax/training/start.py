"""All that happens before the first step: take the workdirs, open the data, check everything, and restore."""

import contextlib
import logging
import math
from collections.abc import Sequence

from jax.sharding import Mesh

from bsf_jax.config import batch_settings, checked, flatten
from bsf_jax.data.inputs import Inputs, open_inputs
from bsf_jax.devices import hosts
from bsf_jax.devices.mesh import make_mesh
from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import TrainedOn
from bsf_jax.jobs import earlier_releases, sweep
from bsf_jax.jobs.lease import claim
from bsf_jax.jobs.workdir import OUTPUTS, RECORD, Workdir
from bsf_jax.training import footprint, peers, warm_start
from bsf_jax.training.build import make_trainer, sizes_of
from bsf_jax.training.checkpoints import restore
from bsf_jax.training.defaults import derive_settings
from bsf_jax.training.evaluate import evaluate_state
from bsf_jax.training.export import Result
from bsf_jax.training.feed import Feed
from bsf_jax.training.run import Run, going_on
from bsf_jax.training.schedules import steps_by_kind

_log = logging.getLogger(__name__)


def start_runs(runs: Sequence[Run], resources: contextlib.ExitStack) -> Feed | None:
    """Gets each run ready for its next step, or ends it. Returns the feed of those that go on, if any do."""
    _check_same_batches(runs)
    for run in runs:
        with run.failing_alone():
            _claim_workdir(run)
    if not (runs := going_on(runs)):
        return None

    num_blocks = math.gcd(*(run.config.model.num_blocks for run in runs))
    mesh = make_mesh(num_blocks, runs[0].config.mesh.data, runs[0].config.mesh.model)
    # The model is checked for memory and for rounding at the place where the data is opened, so that is the deepest.
    deepest = max(runs, key=lambda run: run.config.data.layer)
    earlier = hosts.on_first(lambda: peers.shared_earlier(runs))
    inputs = open_inputs(deepest.config, earlier, runs[0].parent.data if runs[0].parent else None)
    reuse = deepest.config.data.reuse
    if not reuse and (model := inputs.source.model):
        reuse = hosts.on_first(lambda: peers.shared_reuse(runs, model))
    by_place = {_place_of(deepest): inputs}
    for run in runs:
        with run.failing_alone():
            if (place := _place_of(run)) not in by_place:
                by_place[place] = inputs.at(*place)
            _record_start(run, by_place[place], reuse or 1, mesh)
    if not (runs := going_on(runs)):
        return None

    _check_same_batches(runs)  # now with their derived settings
    footprint.check_memory(mesh, [sizes_of(run.config, run.reads.width) for run in runs])
    sources = [source for run in runs for source in (run.reads, run.writes)]
    feed = Feed(runs[0].config, inputs.training, sources, mesh, resources)
    for run in runs:
        with run.failing_alone():
            _restore_or_initialize(run, feed)
    return feed if going_on(runs) else None


def _place_of(run: Run) -> tuple[int, str]:
    return run.config.data.layer, run.config.data.site


def _check_same_batches(runs: Sequence[Run]) -> None:
    first, *others = (batch_settings(run.config) for run in runs)
    for other in others:
        files.refuse_changes(first, other, "Runs that train together must read the same batches.")


def _claim_workdir(run: Run) -> None:
    """Fills in what the config leaves to the run's record, or else to its parent. Then it takes the workdir."""
    config = run.config
    if hosts.on_first(lambda: Workdir(run.folder).is_used):
        config.update_from_flattened_dict(Workdir(run.folder).settings(config))
    elif config.train.start_from:
        run.parent = warm_start.load_parent(config)
        warm_start.inherit(config, run.parent)
        warm_start.check_fits(config, run.parent)
    # The first check comes before the claim, so that a wrong config leaves the folder's status as it is.
    hosts.gather(lambda: Workdir(run.folder).check_config(config))
    run.lease = run.resources.enter_context(claim(run.folder, RECORD, OUTPUTS))
    run.workdir = Workdir(run.folder)
    hosts.gather(lambda: run.workdir.check_config(config))


def _record_start(run: Run, inputs: Inputs, reuse: int, mesh: Mesh) -> None:
    """Checks the config against the data, and fills in its derived settings. A run that has finished ends here."""
    run.inputs = inputs
    run.reads = run.writes = inputs.source
    config = run.config
    workdir = run.workdir
    source = inputs.source
    if run.parent:
        warm_start.fit_to_data(config, run.parent, inputs.training)
        checked(config)
    if config.model.block_size > source.width:
        raise BsfError(f"model.block_size={config.model.block_size} is more than the data's width, {source.width}.")
    identity = inputs.identity()
    first, *others = hosts.gather(lambda: flatten(config) | identity)
    for other in others:
        files.refuse_changes(first, other, "The first host and another differ in their config or data.")
    hosts.on_first(lambda: sweep.check_same_data(run.folder, config, identity))

    context_length = source.site.context_length if source.site else 0
    derived = derive_settings(config, source.width, inputs.training.tokens, reuse, context_length)
    checksums = inputs.checksums()
    chunks = inputs.training.record
    fingerprint = source.site.fingerprint if source.site else ""
    workdir.record = hosts.on_first(lambda: workdir.begin(config, derived, identity, checksums, chunks, fingerprint))
    config.update_from_flattened_dict(derived | workdir.record["derived"])
    if hosts.on_first(lambda: workdir.is_finished):
        run.end(Result.from_summary(workdir, hosts.on_first(lambda: files.read_json(workdir.summary))))
        return

    sizes = sizes_of(config, source.width)
    footprint.check_memory(mesh, [sizes])
    hosts.on_first(lambda: workdir.check_space(footprint.disk_bytes(config, sizes)))
    inputs.leave_out_copies(_record_training_data(run))


def _record_training_data(run: Run) -> TrainedOn:
    """Saves the hashes by which `bsf eval` recognises this data. Arrays need a pass for that, so it is done once."""
    saved = TrainedOn.read(run.folder) if run.workdir.is_used else None
    if all(hosts.gather(lambda: saved is not None)) and saved is not None:
        return saved
    hashes = warm_start.with_parents_data(run.inputs.trained_on, run.parent) if run.parent else run.inputs.trained_on
    hosts.on_first(lambda: hashes.write(run.folder))
    return hashes


def _restore_or_initialize(run: Run, feed: Feed) -> None:
    """Begins the run at its newest checkpoint, or else at its start."""
    config = run.config
    source = run.reads
    kinds = steps_by_kind(config)
    trainers = {kind: make_trainer(config, source.width, feed.mesh, kind=kind) for kind in kinds}
    trainer = trainers[config.model.kind]
    sizes = trainer.sizes
    _log.info(
        f"Training {' and then '.join(kinds)}, "
        f"G={sizes.num_blocks}, b={sizes.block_size}, k={sizes.k}, d={sizes.width}: "
        f"{trainer.steps:,} steps of {config.train.batch_size:,} tokens, "
        f"at a peak learning rate of {config.train.learning_rate:.3g}.\n"
        f"Mesh of {feed.mesh.local_devices[0].device_kind}: {dict(feed.mesh.shape)}. Kernels: {trainer.kernels}."
    )
    held_out = run.inputs.held_out  # read now, so that a fault in it costs no training
    state = restore(run.workdir.checkpoints, trainer.abstract_state())
    if state is not None:
        _log.info(f"Resuming {run.folder} from step {int(state.step):,}.")
        if notice := earlier_releases.notice_for(run.workdir.record):
            _log.warning(notice)
    elif config.train.start_from:
        parent = run.parent or warm_start.load_parent(config)
        state = warm_start.warm_state(trainer, parent, feed.normalization(source))
        message = f"Starting from {config.train.start_from}, as a dictionary of kind {config.model.kind}."
        if held_out is not None:
            fvu = evaluate_state(trainer, state, held_out).metrics["eval_fvu"]
            message += f" Before any training, its held-out FVU is {fvu:.4f}."
        _log.info(message)
    else:
        state = trainer.initial_state(feed.normalization(source))
    run.parent = None  # it may take gigabytes
    run.begin(trainers, state)
