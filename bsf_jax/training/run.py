"""A run from end to end: take the workdir, check everything, and at last export. It may fail while others go on."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from jax.sharding import Mesh
from ml_collections import ConfigDict

from bsf_jax import hosts, left_out
from bsf_jax.analysis import BlockTokens
from bsf_jax.config import checked, flatten
from bsf_jax.data.inputs import Inputs
from bsf_jax.errors import BsfError, Stopped
from bsf_jax.formats import files, paths
from bsf_jax.formats.dictionary import TrainedOn
from bsf_jax.formats.normalization import MASKED
from bsf_jax.jobs import sweep
from bsf_jax.jobs.lease import claim
from bsf_jax.jobs.workdir import OUTPUTS, RECORD, Workdir
from bsf_jax.training import footprint
from bsf_jax.training.defaults import derive_settings
from bsf_jax.training.export import export
from bsf_jax.training.fit import Fit
from bsf_jax.training.step import make_trainer

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Result:
    export: str
    metrics: dict[str, Any]
    examples: list[BlockTokens]


class Run:
    """Its methods are called in the order written, by every host, inside `guard`."""

    def __init__(self, config: ConfigDict, folder: paths.PathLike):
        self.config, self._folder = checked(config), paths.to_path(folder)
        self.resources = contextlib.ExitStack()
        self.outcome: Result | BsfError | Stopped | None = None

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Ends this run alone, on an error that every host meets. Any other ends the job."""
        try:
            yield
        except (BsfError, Stopped) as error:
            self.outcome = error
            self.resources.__exit__(type(error), error, error.__traceback__)
        if self.outcome:
            self.resources.close()

    def open(self) -> None:
        hosts.gather(lambda: Workdir(self._folder).check_config(self.config))  # leaves the folder's status as it is
        self.lease = self.resources.enter_context(claim(self._folder, RECORD, OUTPUTS))
        self.workdir = Workdir(self._folder)
        hosts.gather(lambda: self.workdir.check_config(self.config))

    def begin(self, inputs: Inputs, mesh: Mesh) -> None:
        config, workdir, source = self.config, self.workdir, inputs.training.source
        if config.model.block_size > source.width:
            raise BsfError(f"model.block_size={config.model.block_size} is more than the data's width, {source.width}.")
        _check_hosts_agree(flatten(config) | inputs.identity())
        hosts.on_first(lambda: sweep.check_same_data(workdir.folder, config, inputs.identity()))
        derived = derive_settings(config, source.width, inputs.training.tokens)
        about_data = inputs.identity(), inputs.checksums(), (inputs.training.start, inputs.training.stop)
        fingerprint = source.site.fingerprint if source.site else ""
        workdir.record = hosts.on_first(lambda: workdir.begin(config, derived, *about_data, fingerprint))
        config.update_from_flattened_dict(workdir.record["derived"])
        if hosts.on_first(lambda: workdir.is_finished):
            return self._sum_up(hosts.on_first(lambda: files.read_json(workdir.summary)))
        self._record_training_data(inputs)
        trainer = make_trainer(config, source.width, mesh)
        sizes, settings = trainer.sizes, config.train
        hosts.on_first(lambda: workdir.check_space(footprint.disk_bytes(config, sizes)))
        _log.info(
            f"Training {config.model.kind}, G={sizes.num_blocks}, b={sizes.block_size}, k={sizes.k}, d={sizes.width}: "
            f"{trainer.steps:,} steps of {settings.batch_size:,} tokens, "
            f"at a peak rate of {settings.learning_rate:.3g}.\n"
            f"Mesh of {mesh.local_devices[0].device_kind}: {dict(mesh.shape)}. Kernels: {trainer.kernels}."
        )
        self.fit = Fit(trainer, workdir, self.lease, self.resources)

    def stop(self, how: type[Stopped]) -> None:
        self.fit.save()
        raise how(f"{self._folder} was {how.state} at step {self.fit.step:,}, and saved. The same command resumes it.")

    def finish(self, inputs: Inputs) -> None:
        evaluation = self.fit.conclude(inputs.held_out)
        self._sum_up(export(self.fit.trainer, self.fit.state, inputs, evaluation, self.workdir, self.fit.masked.share))

    def _record_training_data(self, inputs: Inputs) -> None:
        """Saves the data's hashes for the run's dictionaries. Arrays need a pass for that, so it is done once."""
        folder = self.workdir.folder
        saved = TrainedOn.read(folder) if self.workdir.is_used else None
        if not all(hosts.gather(lambda: saved is not None)) or saved is None:
            saved = inputs.trained_on
            hosts.on_first(lambda: inputs.trained_on.write(folder))
        inputs.leave_out_copies(saved)

    def _sum_up(self, summary: dict[str, Any]) -> None:
        metrics = summary["metrics"]
        left_out.report(round(metrics.get("masked", 0) * metrics["tokens"]), "training token", MASKED)
        examples = [BlockTokens(**example) for example in summary["examples"]]
        self.outcome = Result(str(self.workdir.export), metrics, examples)


def _check_hosts_agree(facts: dict[str, Any]) -> None:
    first, *others = hosts.gather(lambda: facts)
    for other in others:
        files.refuse_changes(first, other, "The first host and another differ in their config or data.")
