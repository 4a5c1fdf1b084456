"""What a run leaves when it finishes: the dictionary, and a summary."""

from typing import Any

import jax
import numpy as np

from bsf_jax import hosts
from bsf_jax.analysis import BlockTokens, top_tokens
from bsf_jax.data.inputs import Inputs
from bsf_jax.data.sources import TextSource
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord, write_dictionary
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.mesh import blocks_to_host
from bsf_jax.training.evaluate import Evaluation
from bsf_jax.training.state import TrainState
from bsf_jax.training.step import Trainer

_EXAMPLE_BLOCKS = 8


def export(
    trainer: Trainer, state: TrainState, inputs: Inputs, evaluation: Evaluation | None, workdir: Workdir
) -> dict[str, Any]:
    """Returns the summary. It is written last, and so marks the run as finished."""
    config, model, dictionary = trainer.config, trainer.config.model, trainer.dictionary(state.params)
    frames, gain, is_dead = (
        blocks_to_host(array, trainer.mesh)
        for array in (dictionary.frames[...], dictionary.gain, trainer.is_dead(state))
    )
    metrics = {
        "step": trainer.steps,
        "tokens": trainer.steps * config.train.batch_size,
        "active_blocks": model.k,
        "active_latents": model.k * model.block_size,
        "dead": float(is_dead.mean()),
        "dead_after_tokens": config.train.dead_after_tokens,
        **(evaluation.metrics if evaluation else {}),
    }
    normalization, site = jax.device_get(state.normalization), inputs.training.source.site
    record = DictionaryRecord(frames, gain, normalization, model.k, site, config.to_dict(), metrics)

    def write() -> dict[str, Any]:
        write_dictionary(workdir.export, record)
        examples = _examples(inputs, evaluation) if evaluation else []
        summary = {"metrics": metrics, "examples": [vars(example) for example in examples]}
        files.write_json(workdir.summary, summary)
        return summary

    return hosts.on_first(write)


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
