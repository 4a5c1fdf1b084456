"""The config's fields: their defaults, meanings and limits, and how a config is loaded and overridden."""

import dataclasses
import difflib
import importlib.resources
import math
import os
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.errors import BsfError
from bsf_jax.kinds import KINDS

_TRAINABLE = {name: kind for name, kind in KINDS.items() if kind.is_trainable}


@dataclasses.dataclass(frozen=True)
class Field:
    default: bool | int | float | str
    doc: str
    least: float = 0
    most: float = math.inf
    choices: tuple[str, ...] = ()
    may_change: bool = False  # when a run resumes


FIELDS = {
    "seed": Field(0, "Seeds the initial frames, the order of the data and revival.", most=2**32 - 1),
    # What the data holds is compared when a run resumes, so its files may move.
    "data.path": Field(
        "", "A store, or files of activations: paths, folders or globs, split by commas.", may_change=True
    ),
    "data.text": Field(
        "", "Text to stream through `data.model`, in place of `data.path`. Given the same way.", may_change=True
    ),
    "data.images": Field("", "Images to stream through a vision model, likewise.", may_change=True),
    "data.width": Field(
        0, "If not 0, data of another width is refused, and `bsf plan` needs no data.", may_change=True
    ),
    "data.text_field": Field("text", "The field or column that holds the text, or the conversation."),
    "data.model": Field("", "The model to stream from: a name on the Hugging Face Hub, or a folder.", may_change=True),
    "data.revision": Field("", "The model's branch, tag or commit. Empty means its main branch.", may_change=True),
    "data.layer": Field(-1, "Stream the residual leaving this block, counted from zero. -1 means not set.", least=-1),
    "data.site": Field(
        "residual",
        "What to read at `data.layer`: the residual stream that leaves the block, or what its MLP or attention adds.",
        choices=("residual", "mlp", "attention"),
    ),
    "data.context_length": Field(128, "Positions in a streamed window, BOS included.", least=2),
    "data.dtype": Field(
        "auto",
        "The type of the model's matmuls. `auto` is bfloat16 on an accelerator, and float32 on CPU. Resuming keeps it.",
        choices=("auto", "float32", "bfloat16"),
        may_change=True,
    ),
    "data.backend": Field(
        "auto", "What runs the model. `auto` is JAX where it can.", choices=("auto", "jax", "torch"), may_change=True
    ),
    "data.trust_remote_code": Field(False, "Run the code in the model's repository, if it needs any.", may_change=True),
    "data.shuffle_tokens": Field(
        0,
        "Tokens that are mixed together. 0 (automatic): 131,072, or more for a bucket or a long stream.",
        most=2**26,
    ),
    "data.read_tokens": Field(
        0, "Consecutive tokens that are read in one piece. 0 follows where the data lies.", most=2**26
    ),
    "data.max_norm_ratio": Field(2.5, "Tokens whose norm is over this many times the median are masked.", least=1),
    "model.kind": Field(
        "grassmannian",
        "The kind of dictionary. " + " ".join(f"`{name}`: {kind.summary}." for name, kind in _TRAINABLE.items()),
        choices=tuple(_TRAINABLE),
    ),
    "model.num_blocks": Field(4096, "G, the number of blocks.", least=1, most=2**24),
    "model.block_size": Field(4, "b, the dimensions of a block.", least=1, most=64),
    "model.k": Field(16, "The blocks that are active for a token; for `group_lasso`, on average.", least=1, most=4096),
    "model.gain": Field(
        "per_block", "Which of a Grassmannian's gains are learnt.", choices=("per_block", "shared", "none")
    ),
    "model.adaptive": Field(False, "Blocks find their own sizes, of at most `model.block_size`, which is 2 to 8."),
    "model.total_dimensions": Field(0, "The most that adaptive blocks may have together. 0 takes half of G times b."),
    "train.tokens": Field(
        10_000_000, "Tokens to train on, rounded down to whole batches. Shorter data is repeated.", least=1
    ),
    "train.batch_size": Field(0, "Tokens in a step, over all devices. 0 follows the run's length.", most=2**20),
    "train.learning_rate": Field(0.0, "The peak rate. 0 follows d, the batch size and the run's length."),
    "train.growth_share": Field(
        0.4, "The share of the run over which a BSF's blocks grow from one row to b. 0 turns growth off.", most=0.9
    ),
    "train.noise": Field(
        0.0,
        "Denoising: Gaussian noise of this size, against the data's 1, goes on the input and not the target.",
        most=10,
    ),
    "train.dead_after_tokens": Field(
        0, "A block not selected for this long is dead. 0 follows G, k and the run's length."
    ),
    "train.revive": Field(True, "Restart dead blocks on tokens that are badly reconstructed."),
    "eval.path": Field(
        "", "A store or `.npy` files to evaluate on. Empty holds out the last documents of the data.", may_change=True
    ),
    "eval.tokens": Field(32768, "Held-out tokens to evaluate on, kept in memory. 0 turns evaluation off.", most=2**24),
    "eval.every_steps": Field(
        5000, "Steps between evaluations. There is always one at the end.", least=1, may_change=True
    ),
    "checkpoint.every_steps": Field(
        1000, "Steps between checkpoints. There is always one at the end.", least=1, may_change=True
    ),
    "checkpoint.every_minutes": Field(
        15.0, "Also save once this long has passed since the last checkpoint. 0 saves by steps alone.", may_change=True
    ),
    "checkpoint.keep": Field(2, "How many of the newest checkpoints are kept.", least=1, may_change=True),
    "checkpoint.snapshots": Field(
        0, "Dictionaries to export on the way, each after twice the steps of the one before.", most=20, may_change=True
    ),
    "log.every_steps": Field(20, "Steps that each line of metrics sums over.", least=1, may_change=True),
    "log.wandb_project": Field(
        "", "Mirror the config and metrics to this Weights & Biases `project` or `entity/project`.", may_change=True
    ),
    "mesh.data": Field(0, "Devices that share a batch. 0 takes those that `mesh.model` leaves.", may_change=True),
    "mesh.model": Field(0, "Devices that share the blocks. 0 takes as many of a node's as divide G.", may_change=True),
    "kernels.select": Field(
        "auto", "The top-k. A named one fails where it cannot run.", choices=("auto", "xla", "pallas"), may_change=True
    ),
    "kernels.energy": Field(
        "auto", "The encoder matmul, likewise.", choices=("auto", "xla", "bfloat16", "pallas"), may_change=True
    ),
    "kernels.decode": Field(
        "auto", "Decoding and its gradient, likewise.", choices=("auto", "dense", "sparse", "pallas"), may_change=True
    ),
    "kernels.update": Field(
        "auto", "The optimiser's update and retraction, likewise.", choices=("auto", "xla", "pallas"), may_change=True
    ),
    "kernels.dtype": Field(
        "auto",
        "The type of the dictionary's matmuls. `auto` is bfloat16 where the hardware makes that pay.",
        choices=("auto", "float32", "bfloat16"),
        may_change=True,
    ),
}


def default_config() -> ConfigDict:
    """Every field at its default. It is locked, so that a mistyped key fails where it is written."""
    config = ConfigDict()
    for key, field in FIELDS.items():
        section, _, name = key.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict()
        (config[section] if section else config)[name] = field.default
    return config.lock()


def flatten(config: ConfigDict) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= (
            {f"{name}.{key}": leaf for key, leaf in flatten(value).items()}
            if isinstance(value, ConfigDict)
            else {name: value}
        )
    return flat


def load_config(name_or_file: str = "base", overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Runs `get_config()` of a shipped config or a Python file, then applies overrides such as `{"model.k": 8}`."""
    return from_settings(_call(name_or_file, "get_config", flatten) | dict(overrides or {}))


def load_sweep(name_or_file: str) -> list[dict[str, Any]]:
    """The grids that `get_sweep()` of a config returns: one, or a list. Empty if it has no such function."""

    def as_grids(sweep: Any) -> list[dict[str, Any]]:
        return [dict(grid) for grid in (sweep if isinstance(sweep, list | tuple) else [sweep])]

    return _call(name_or_file, "get_sweep", as_grids)


def shipped_configs() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("bsf_jax.configs").joinpath("base.py"))).parent
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def batch_settings(config: ConfigDict) -> dict[str, Any]:
    """All that decides a run's batches, and their place on the devices."""
    deciding = ("seed", "data.", "mesh.", "eval.path", "eval.tokens", "train.tokens", "train.batch_size")
    return {key: value for key, value in flatten(config).items() if key.startswith(deciding)}


def checked(config: ConfigDict) -> ConfigDict:
    """A copy of a config that is fit to train with. The checks that need the data or the devices come later."""
    config = from_settings(flatten(config))
    data, model = config.data, config.model
    if sum(map(bool, (data.path, data.text, data.images))) != 1:
        raise BsfError("Set one of data.path, for saved activations, and data.text or data.images, for a stream.")
    if not data.path and (not data.model or data.layer < 0):
        raise BsfError("A stream needs data.model, and a data.layer of 0 or more.")
    if model.k > model.num_blocks:
        raise BsfError(f"model.k={model.k} is more than model.num_blocks={model.num_blocks}.")
    if KINDS[model.kind].is_rectified and model.block_size != 1:
        latents = f"model.num_blocks={model.num_blocks * model.block_size} and model.k={model.k * model.block_size}"
        raise BsfError(f"An SAE has model.block_size=1. For as many latents as this BSF, also set {latents}.")
    if model.adaptive and (model.kind != "grassmannian" or not 2 <= model.block_size <= 8):
        raise BsfError("model.adaptive needs model.kind=grassmannian, and a model.block_size from 2 to 8.")
    if model.total_dimensions and not (model.adaptive and model.total_dimensions >= model.k):
        raise BsfError(f"model.total_dimensions needs model.adaptive=true, and must be at least model.k={model.k}.")
    if config.train.tokens < config.train.batch_size:
        raise BsfError(f"train.tokens={config.train.tokens} is less than train.batch_size={config.train.batch_size}.")
    return config


def parse_count(text: Any) -> int:
    """A whole number, written as 1000000, 1_000_000 or 1e6."""
    number = float(text)
    if not number.is_integer():
        raise ValueError(text)
    return int(number)


def split_paths(paths: str) -> list[str]:
    # Unlike Path.exists, it is false for a list that is too long to be one file's name.
    return [paths] if os.path.lexists(paths) else [path.strip() for path in paths.split(",") if path.strip()]


def _call(name_or_file: str, function: str, convert: Callable[[Any], Any]) -> Any:
    shipped = shipped_configs()
    path = shipped.get(name_or_file, Path(name_or_file).expanduser())
    if not path.is_file():
        raise BsfError(f"The config {name_or_file} is neither a file nor one of {', '.join(shipped)}.")
    try:
        return convert(({"get_sweep": list} | runpy.run_path(str(path)))[function]())
    except BsfError:
        raise
    except Exception as error:  # the user's own code may raise anything
        raise BsfError(
            f"{function}() in {path} failed: {type(error).__name__}: {' '.join(str(error).split())}"
        ) from error


def from_settings(values: Mapping[str, Any]) -> ConfigDict:
    """The defaults, with values such as `{"model.k": 8}`."""
    config = default_config()
    for key, value in values.items():
        if key not in FIELDS:
            guesses = difflib.get_close_matches(key, FIELDS, n=1) or [
                name for name in FIELDS if name.endswith(f".{key}")
            ]
            hint = f"Did you mean {guesses[0]}?" if guesses else "`bsf train --help` lists the fields."
            raise BsfError(f"The config has no field {key}. {hint}")
        config.update_from_flattened_dict({key: _converted(key, value)})
    return config


def _converted(key: str, value: Any) -> bool | int | float | str:
    field = FIELDS[key]
    if isinstance(field.default, bool):
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise BsfError(f"{key} must be true or false, not {value!r}.")
        return str(value).lower() in ("true", "1")
    if isinstance(field.default, str):
        if field.choices and value not in field.choices:
            raise BsfError(f"{key} must be one of {', '.join(field.choices)}, not {value!r}.")
        return "" if value is None else str(value)
    is_whole = isinstance(field.default, int)
    try:
        number = parse_count(value) if is_whole else float(value)
    except (TypeError, ValueError):
        raise BsfError(f"{key} must be a {'whole ' if is_whole else ''}number, not {value!r}.") from None
    if not (field.least <= number <= field.most and math.isfinite(number)):
        limits = (
            f"a finite number, {field.least} or more"
            if field.most == math.inf
            else f"from {field.least} to {field.most:,}"
        )
        raise BsfError(f"{key} must be {limits}, not {value}.")
    return number
