"""Dictionaries from a run: on its way, from its checkpoints, and when it finishes, with a summary."""

from typing import Any

import jax
import numpy as np

from bsf_jax import hosts
from bsf_jax.analysis import BlockTokens, top_tokens
from bsf_jax.data.held_out import read_held_out, sample_chunks
from bsf_jax.data.inputs import Inputs
from bsf_jax.data.sources import TextSource
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord, TrainedOn, write_dictionary
from bsf_jax.formats.site import Site
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.mesh import blocks_to_host
from bsf_jax.model import grassmann
from bsf_jax.training.evaluate import Evaluation, evaluate
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer

_EXAMPLE_BLOCKS = 8
_MEASURED_TOKENS = 8192  # of the training data, if none are held out


def export(
    trainer: Trainer, state: TrainState, inputs: Inputs, evaluation: Evaluation | None, workdir: Workdir, masked: float
) -> dict[str, Any]:
    """Returns the summary. It is written last, and so marks the run as finished."""
    config, model = trainer.config, trainer.config.model
    is_dead = blocks_to_host(trainer.is_dead(state), trainer.mesh)
    sizes = blocks_to_host(grassmann.sizes(state.params["frames"]), trainer.mesh)
    metrics: dict[str, Any] = {
        "step": trainer.steps,
        "tokens": trainer.steps * config.train.batch_size,
        "masked": masked,
        "active_blocks": model.k,
        "active_latents": model.k * model.block_size,
        "dead": float(is_dead[sizes > 0].mean()),
        "dead_after_tokens": config.train.dead_after_tokens,
        **(evaluation.metrics if evaluation else {}),
    }
    if model.adaptive:
        used = sizes[evaluation.blocks] if evaluation else sizes[sizes > 0]
        metrics |= {"active_latents": round(model.k * float(used.mean()), 1), "sizes": np.bincount(sizes).tolist()}
    if trainer.kind.is_thresholded:  # its k is only a target
        measured = evaluation or evaluate(trainer, state, read_held_out(inputs.training, _MEASURED_TOKENS).activations)
        active = measured.metrics["eval_active_blocks"]
        metrics |= {"active_blocks": round(active, 2), "active_latents": round(active * model.block_size, 2)}
    record = record_of(trainer, state, workdir, metrics)

    def write() -> dict[str, Any]:
        write_dictionary(workdir.export, record)
        examples = _examples(inputs, evaluation) if evaluation else []
        summary = {"metrics": metrics, "examples": [vars(example) for example in examples]}
        files.write_json(workdir.summary, summary)
        return summary

    return hosts.on_first(write)


def snapshot(trainer: Trainer, state: TrainState, workdir: Workdir) -> None:
    record = record_of(trainer, state, workdir)
    hosts.on_first(lambda: write_dictionary(workdir.snapshots / str(record.metrics["step"]), record))


def record_of(
    trainer: Trainer, state: TrainState, workdir: Workdir, metrics: dict[str, Any] | None = None
) -> DictionaryRecord:
    config, data, normalization = trainer.config, workdir.data, jax.device_get(state.normalization)
    on_mesh = trainer.dictionary(state.params).terms()
    offset = jax.device_get(on_mesh.pop("offset", None))
    terms: dict[str, Any] = {name: blocks_to_host(array, trainer.mesh) for name, array in on_mesh.items()}
    if offset is not None:  # it moves into the mean, and the bias makes up for that
        normalization = normalization._replace(mean=normalization.undo(offset))
        terms |= {"bias": terms["bias"] + terms["encoder"] @ offset, "gain": np.ones(len(terms["bias"]), np.float32)}
    return DictionaryRecord(
        normalization=normalization,
        k=None if trainer.kind.is_thresholded else config.model.k,
        site=Site.from_header(data) if "layer" in data else None,
        config=config.to_dict(),
        metrics=metrics or {"step": int(state.step), "tokens": int(state.step) * config.train.batch_size},
        kind=config.model.kind,
        data=data,
        trained_on=TrainedOn.read(workdir.folder),
        **terms,
    )


def _examples(inputs: Inputs, evaluation: Evaluation) -> list[BlockTokens]:
    """Blocks spread evenly over the ranking by how often each is a token's strongest, from the better half."""
    if not inputs.evaluation or not isinstance(source := inputs.evaluation.source, TextSource):
        return []
    leaders, counts = np.unique(evaluation.blocks[evaluation.blocks[:, 0] >= 0, 0], return_counts=True)
    if not len(leaders):
        return []
    ranks = np.unique(np.linspace(0, (len(leaders) - 1) // 2, _EXAMPLE_BLOCKS, dtype=int))
    labels = source.spell(sample_chunks(inputs.evaluation, inputs.eval_tokens)).labels
    ids = labels.ids[: len(evaluation.kept)][evaluation.kept]
    chosen = leaders[np.argsort(-counts, kind="stable")[ranks]]
    return [top_tokens(evaluation.blocks, evaluation.norms, ids, labels.pieces, block) for block in chosen]
