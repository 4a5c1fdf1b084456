"""A run from end to end: check everything, train, export, and sum up."""

import dataclasses
import logging
from typing import Any

import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from bsf_jax.analysis import BlockTokens, top_tokens
from bsf_jax.config import checked
from bsf_jax.data.order import Order
from bsf_jax.data.sources import TextSource
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord, write_dictionary
from bsf_jax.mesh import make_mesh
from bsf_jax.training.defaults import derive_settings
from bsf_jax.training.evaluate import Evaluation
from bsf_jax.training.inputs import Inputs, open_inputs
from bsf_jax.training.loop import fit
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer, make_trainer
from bsf_jax.training.workdir import OUTPUTS, RECORD, Workdir

_log = logging.getLogger(__name__)
_EXAMPLE_BLOCKS = 8


@dataclasses.dataclass(frozen=True)
class Result:
    export: str
    metrics: dict[str, Any]
    examples: list[BlockTokens]


def train(config: ConfigDict, workdir: files.PathLike) -> Result:
    """Trains and exports a dictionary. Called again, it resumes, or returns the result of a run that has finished."""
    config, folder = checked(config), files.local_path(workdir)
    mesh = make_mesh(config.model.num_blocks, config.mesh.data, config.mesh.model)
    with files.claim(folder, RECORD, OUTPUTS):
        run = Workdir(folder)
        run.check_config(config)
        inputs = open_inputs(config, run.checksums)
        width = inputs.training.source.width
        derived = derive_settings(config, width, inputs.training.tokens)
        config.update_from_flattened_dict(run.begin(config, derived, inputs.identity(), inputs.checksums()))

        if not (run.is_exported and run.summary.exists()):
            order = Order(
                inputs.training.chunk_lengths, config.seed, config.train.batch_size, config.data.shuffle_tokens
            )
            trainer = make_trainer(config, width, mesh)
            _announce(trainer, inputs, order)
            _finish(trainer, inputs, run, *fit(trainer, inputs, order, run))
        summary = files.read_json(run.summary)
    return Result(str(run.export), summary["metrics"], [BlockTokens(**example) for example in summary["examples"]])


def _announce(trainer: Trainer, inputs: Inputs, order: Order) -> None:
    sizes, settings, device = trainer.sizes, trainer.config.train, trainer.mesh.devices.flat[0]
    _log.info(
        f"Training G={sizes.num_blocks}, b={sizes.block_size}, k={sizes.k}, d={sizes.width}: {trainer.steps:,} steps "
        f"of {settings.batch_size:,} tokens, at a peak rate of {settings.learning_rate:.3g}.\n"
        f"Mesh of {device.device_kind}: {dict(trainer.mesh.shape)}. Kernels: {trainer.kernels}."
    )
    if trainer.steps > order.steps_per_epoch:
        passes = trainer.steps / order.steps_per_epoch
        _log.info(f"The data has {inputs.training.tokens:,} tokens to train on, so the run makes {passes:.2f} passes.")


def _finish(trainer: Trainer, inputs: Inputs, run: Workdir, state: TrainState, evaluation: Evaluation | None) -> None:
    config, model = trainer.config, trainer.config.model
    dictionary = trainer.dictionary(state.params)
    arrays = dictionary.frames[...], dictionary.gain, state.normalization, trainer.is_dead(state)
    frames, gain, normalization, is_dead = multihost_utils.process_allgather(arrays, tiled=True)
    metrics = {
        "step": trainer.steps,
        "tokens": trainer.steps * config.train.batch_size,
        "active_blocks": model.k,
        "active_latents": model.k * model.block_size,
        "dead": float(is_dead.mean()),
        "dead_after_tokens": config.train.dead_after_tokens,
        **(evaluation.metrics if evaluation else {}),
    }
    site = inputs.training.source.site
    write_dictionary(
        run.export, DictionaryRecord(frames, gain, normalization, model.k, site, config.to_dict(), metrics)
    )
    examples = _examples(inputs, evaluation) if evaluation else []
    files.write_json(run.summary, {"metrics": metrics, "examples": [vars(example) for example in examples]})


def _examples(inputs: Inputs, evaluation: Evaluation) -> list[BlockTokens]:
    """Blocks spread evenly over the ranking by how often each is a token's strongest, from the better half."""
    source, held_out = inputs.evaluation and inputs.evaluation.source, inputs.held_out
    if not isinstance(source, TextSource) or held_out is None or held_out.token_ids is None:
        return []
    leaders, counts = np.unique(evaluation.blocks[:, 0], return_counts=True)
    ranks = np.unique(np.linspace(0, (len(leaders) - 1) // 2, _EXAMPLE_BLOCKS, dtype=int))
    token_ids, vocabulary = held_out.token_ids[evaluation.kept], source.windows.vocabulary()
    chosen = leaders[np.argsort(-counts, kind="stable")[ranks]]
    return [top_tokens(evaluation.blocks, evaluation.norms, token_ids, vocabulary, block) for block in chosen]
