"""Turns a run's state into a dictionary's files, and sums up a run that has finished."""

import dataclasses
from typing import Any

import jax
import numpy as np

from bsf_jax import left_out
from bsf_jax.analysis import BlockTokens, top_tokens
from bsf_jax.data.held_out import read_held_out, sample_chunks
from bsf_jax.data.inputs import Inputs
from bsf_jax.devices import hosts
from bsf_jax.devices.mesh import blocks_to_host
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord, TrainedOn, write_dictionary
from bsf_jax.formats.normalization import MASKED
from bsf_jax.formats.site import Site
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.model import geometry
from bsf_jax.training.evaluate import Evaluation, evaluate_state
from bsf_jax.training.schedules import kind_at
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer

_EXAMPLE_BLOCKS = 8
_MEASURED_TOKENS = 8192  # of the training data, if none are held out


@dataclasses.dataclass(frozen=True)
class Result:
    """What a finished run gives.

    Attributes:
        export: The folder of the dictionary, for `bsf_jax.analysis.load_dictionary`.
        metrics: The final metrics, such as `eval_fvu` and `dead`.
        examples: The top tokens of a few blocks. It is empty if the data has no text.
    """

    export: str
    metrics: dict[str, Any]
    examples: list[BlockTokens]

    @classmethod
    def from_summary(cls, workdir: Workdir, summary: dict[str, Any]) -> "Result":
        """Returns the result that a run's `summary.json` describes, and reports the tokens that it masked."""
        metrics = summary["metrics"]
        left_out.report(round(metrics.get("masked", 0) * metrics["tokens"]), "training token", MASKED)
        return cls(str(workdir.export), metrics, [BlockTokens(**example) for example in summary["examples"]])


def export(
    trainer: Trainer, state: TrainState, inputs: Inputs, evaluation: Evaluation | None, workdir: Workdir, masked: float
) -> Result:
    """Writes the dictionary and then the summary, which marks the run as finished."""
    metrics = _final_metrics(trainer, state, inputs, evaluation, masked)
    record = record_of(trainer, state, workdir, metrics)

    def write() -> dict[str, Any]:
        write_dictionary(workdir.export, record)
        examples = _examples(inputs, evaluation) if evaluation else []
        summary = {"metrics": metrics, "examples": [vars(example) for example in examples]}
        files.write_json(workdir.summary, summary)
        return summary

    return Result.from_summary(workdir, hosts.on_first(write))


def record_of(
    trainer: Trainer, state: TrainState, workdir: Workdir, metrics: dict[str, Any] | None = None
) -> DictionaryRecord:
    """Returns the state's dictionary in NumPy, as its files hold it. Every host calls it."""
    config = trainer.config
    dictionary = trainer.dictionary(state.params)
    terms: dict[str, Any] = {
        name: blocks_to_host(array, trainer.mesh) for name, array in dictionary.exported_terms().items()
    }
    normalization = jax.device_get(state.normalization)
    offset = jax.device_get(state.params.get("offset", np.zeros_like(normalization.mean)))
    if "encoder" in terms:  # a file's one mean includes the offset, and is taken off the input too
        terms["bias"] = terms["bias"] + terms["encoder"] @ offset
    return DictionaryRecord(
        normalization=normalization._replace(mean=normalization.undo(offset)),
        k=None if trainer.sizes.kind.rule.cut == "threshold" else config.model.k,
        site=Site.from_header(workdir.data) if "layer" in workdir.data else None,
        config=config.to_dict(),
        metrics=metrics or {"step": int(state.step), "tokens": int(state.step) * config.train.batch_size},
        kind=kind_at(config, int(state.step)),
        data=workdir.data,
        trained_on=TrainedOn.read(workdir.folder),
        **terms,
    )


def _final_metrics(
    trainer: Trainer, state: TrainState, inputs: Inputs, evaluation: Evaluation | None, masked: float
) -> dict[str, Any]:
    config = trainer.config
    is_dead = blocks_to_host(trainer.is_dead(state), trainer.mesh)
    sizes = blocks_to_host(geometry.sizes(state.params["frames"]), trainer.mesh)
    active_blocks = config.model.k
    if trainer.sizes.kind.rule.cut == "threshold":  # its k is only a target
        measured = evaluation
        if not measured:
            measured = evaluate_state(trainer, state, read_held_out(inputs.training, _MEASURED_TOKENS))
        active_blocks = measured.metrics["eval_active_blocks"]
    metrics = {
        "step": trainer.steps,
        "tokens": trainer.steps * config.train.batch_size,
        "masked": masked,
        "active_blocks": round(active_blocks, 2),
        "active_latents": round(active_blocks * config.model.block_size, 2),
        "dead": float(is_dead[sizes > 0].mean()),
        "dead_after_tokens": config.train.dead_after_tokens,
        **(evaluation.metrics if evaluation else {}),
    }
    for callback in trainer.callbacks:
        metrics |= callback.final_metrics(sizes, evaluation.blocks if evaluation else np.flatnonzero(sizes))
    return metrics


def _examples(inputs: Inputs, evaluation: Evaluation) -> list[BlockTokens]:
    """Returns the top tokens of a few blocks.

    Blocks are ranked by how often each is a token's best. The examples are spread evenly over the upper half.
    """
    if not inputs.evaluation or not (source := inputs.evaluation.source.text):
        return []
    best = evaluation.blocks[:, 0]
    leaders, counts = np.unique(best[best >= 0], return_counts=True)
    if not len(leaders):
        return []
    ranks = np.unique(np.linspace(0, (len(leaders) - 1) // 2, _EXAMPLE_BLOCKS, dtype=int))
    chosen = leaders[np.argsort(-counts, kind="stable")[ranks]]
    labels = source.spell(sample_chunks(inputs.evaluation, inputs.eval_tokens)).labels
    ids = labels.ids[: len(evaluation.mask)][evaluation.mask]
    return [top_tokens(evaluation.blocks, evaluation.norms, ids, labels.pieces, block) for block in chosen]
