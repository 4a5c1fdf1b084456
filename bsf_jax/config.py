"""The config's fields: their defaults, meanings and limits, and how a config is loaded and overridden."""

import dataclasses
import difflib
import importlib.resources
import math
import os
import runpy
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.errors import BsfError
from bsf_jax.kinds import KINDS

MAX_TOKENS = 2**32  # of a harvest or a stream
_TRAINABLE = {name: kind for name, kind in KINDS.items() if kind.is_trainable}
_KIND_SUMMARIES = " ".join(f"`{name}`: {kind.summary}." for name, kind in _TRAINABLE.items())


@dataclasses.dataclass(frozen=True)
class Field:
    """One setting. Its type is that of its default."""

    default: bool | int | float | str
    doc: str
    least: float = 0
    most: float = math.inf
    choices: tuple[str, ...] = ()
    may_change: bool = False  # when a run resumes


def _kernel_field(operation: str, *choices: str) -> Field:
    doc = f"The back end that {operation}. `auto` takes the fastest. Any other is an error where it cannot run."
    return Field("auto", doc, choices=("auto", *choices), may_change=True)


FIELDS = {
    "seed": Field(0, "Seeds the first frames, the order of the data, and the revival of dead blocks.", most=2**32 - 1),
    # What the data holds is compared when a run resumes, so its files may move.
    "data.path": Field(
        "",
        "Saved activations to train on: a store from `bsf harvest`, or array files. "
        "Give paths, folders or globs, separated by commas.",
        may_change=True,
    ),
    "data.text": Field(
        "",
        "Text to run through `data.model` during training, instead of `data.path`. "
        "Give paths, folders or globs, separated by commas.",
        may_change=True,
    ),
    "data.images": Field(
        "", "Images to run through a vision model during training, given as `data.text` is.", may_change=True
    ),
    "data.width": Field(
        0,
        "d, the width of an activation. If it is set, data of another width is refused, and `bsf plan` needs no data.",
        may_change=True,
    ),
    "data.text_field": Field("text", "The field or column that holds the text, or the conversation."),
    "data.model": Field(
        "",
        "The model to run, or that the arrays came from: a name on the Hugging Face Hub, or a folder.",
        may_change=True,
    ),
    "data.revision": Field(
        "",
        "The model's branch, tag or commit. Empty means its main branch. A run that resumes keeps its commit.",
        may_change=True,
    ),
    "data.layer": Field(-1, "The model's layer to read, counted from zero. -1 means not set.", least=-1),
    "data.site": Field(
        "residual",
        "What to read at `data.layer`: the residual stream that leaves it, or what its MLP or attention adds to that.",
        choices=("residual", "mlp", "attention"),
    ),
    "data.context_length": Field(
        128, "Text is cut into windows of this many positions, which include BOS or other delimiters.", least=2
    ),
    "data.dtype": Field(
        "auto",
        "The type of the language model's matmuls. `auto` is float32 on CPU. "
        "On an accelerator it is bfloat16, unless one pass shows that to be too coarse. "
        "A run that resumes keeps the type that it had.",
        choices=("auto", "float32", "bfloat16"),
        may_change=True,
    ),
    "data.max_rounding_noise": Field(
        0.003,
        "With `data.dtype=auto`, the model runs in float32 if bfloat16 would add noise above this share of the "
        "variance.",
        may_change=True,
    ),
    "data.backend": Field(
        "auto",
        "The framework that runs the model. `auto` is JAX if it has the architecture, and otherwise PyTorch.",
        choices=("auto", "jax", "torch"),
        may_change=True,
    ),
    "data.trust_remote_code": Field(False, "Run the code in the model's repository, if it needs any.", may_change=True),
    "data.shuffle_tokens": Field(
        0,
        "The size of the shuffle buffer, in tokens. "
        "0 (automatic): 131,072 to 524,288, or more for a long context, a bucket, a long stream or reuse.",
        most=2**26,
    ),
    "data.reuse": Field(
        0,
        "How many times each shuffle buffer is trained on. A stream reads `train.tokens` / `data.reuse` tokens. "
        "0 (automatic): up to 4 for a costly stream that fits in two buffers, and otherwise 1.",
        most=64,
    ),
    "data.read_tokens": Field(
        0,
        "How many consecutive tokens to read in one piece. 0 (automatic): 1 on a local disk, 4 MiB in a bucket.",
        most=2**26,
    ),
    "data.max_norm_ratio": Field(2.5, "Tokens whose norm is over this many times the median are masked.", least=1),
    "model.kind": Field(
        "grassmannian",
        f"The kind of dictionary. {_KIND_SUMMARIES} `inherited`: that of `train.start_from`.",
        choices=(*_TRAINABLE, "inherited"),
    ),
    "model.num_blocks": Field(4096, "G, the number of blocks.", most=2**24),
    "model.block_size": Field(4, "b, the dimensions of a block.", most=64),
    "model.k": Field(
        16, "k, the number of blocks that a token uses. Where thresholds decide, it is the mean.", most=4096
    ),
    "model.gain": Field(
        "per_block",
        "Whether a Grassmannian dictionary learns a gain for each block, one gain for all, or none.",
        choices=("per_block", "shared", "none"),
    ),
    "model.offset": Field(False, "Learn an offset to the mean. A kind with a free encoder always does."),
    "model.adaptive": Field(False, "Let blocks find their own sizes, up to `model.block_size`, which must be 2 to 8."),
    "model.total_dimensions": Field(
        0, "The most dimensions that adaptive blocks may have together. 0 (automatic): half of G times b."
    ),
    "train.tokens": Field(
        10_000_000,
        "Tokens to train on, counting repeats, rounded down to whole batches. Shorter data is repeated.",
        least=1,
    ),
    "train.start_from": Field(
        "",
        "A dictionary to train further, ours or another tool's, instead of starting at random. "
        "G and b are that dictionary's. So are the kind and k, unless a flag or the config sets them. "
        "A shipped config's sizes are ignored, and its recipe gives way to that of an inherited kind.",
    ),
    "train.batch_size": Field(
        0,
        "Tokens in a step, over all devices. 0 (automatic): about the square root of `train.tokens`, up to 8,192.",
        most=2**20,
    ),
    "train.learning_rate": Field(
        0.0, "The peak learning rate. 0 (automatic): lower for wider data and for runs of more steps."
    ),
    "train.growth_share": Field(
        0.0,
        "The share of the run over which blocks grow from one row to b, and a token's blocks from one to k. "
        "Set 0.4 to recover planted subspaces. A run that resumes keeps the share that it had.",
        most=0.9,
    ),
    "train.anchored_until": Field(
        0.0,
        "The share of the run in which a Grassmannian dictionary chooses blocks as the kind `anchored` does. "
        "Other kinds and adaptive blocks ignore it.",
        most=0.99,
    ),
    "train.noise": Field(
        0.0,
        "Train as a denoiser: add Gaussian noise of this standard deviation to the input, whose own is scaled to 1.",
        most=10,
    ),
    "train.dead_after_tokens": Field(
        0, "A block that is not selected for this many tokens is dead. 0 (automatic): about 2% of the run."
    ),
    "train.revive": Field(True, "Restart dead blocks on badly reconstructed tokens, as the section `resample` says."),
    "init.log_gain": Field(
        -0.05, "The logarithm of each gain at the start. With growth, 0 lets rounding decide the first step.", least=-9
    ),
    "init.encoder_norm": Field(0.25, "The length of a free encoder's rows at the start.", least=0.001),
    "loss.emphasis_power": Field(
        0.0, "Weigh the gradient of a block's later rows by this power of its score over the token's norm.", most=10
    ),
    "optimizer.rate_factor": Field(1.0, "Multiplies the automatic learning rate.", least=0.001),
    "optimizer.warm_up_share": Field(0.05, "The share of the run over which the learning rate rises.", most=1),
    "optimizer.momentum_decay": Field(0.8, "Adam's first decay, for the frames.", most=0.9999),
    "optimizer.second_moment_decay": Field(0.95, "Adam's second decay, for the frames.", most=0.9999),
    "optimizer.other_momentum_decay": Field(0.8, "Adam's first decay, for the other parameters.", most=0.9999),
    "optimizer.other_second_moment_decay": Field(0.95, "Adam's second decay, for the other parameters.", most=0.9999),
    "optimizer.ordered_rows": Field(False, "Give each row its own second moment, and let it turn inside its block."),
    "optimizer.first_row_rate": Field(1.0, "The learning rate of a frame's first row, as a share of the other rows'."),
    "optimizer.encoder_rate": Field(0.3, "The learning rate of a free encoder, as a share of the frames'."),
    "optimizer.gain_rate": Field(0.05, "The step of a gain's logarithm, as a share of the angle that a frame turns."),
    "optimizer.bias_rate": Field(0.2, "The step of a bias, as a share of that angle."),
    "optimizer.offset_rate": Field(0.02, "The step of the offset, as a share of that angle."),
    "optimizer.threshold_rate": Field(0.02, "The step of a threshold's logarithm, as a share of that angle."),
    "threshold.slots_per_k": Field(4, "Training compares this many times k blocks with their thresholds.", least=1),
    "threshold.feedback": Field(0.1, "How fast the common level of the thresholds moves, to hold k.", most=1),
    "threshold.edge_width": Field(0.05, "The width of a threshold's soft edge, in logarithms.", least=0.001),
    "resample.dead_until": Field(0.8, "The share of the run in which dead blocks restart.", most=1),
    "resample.jitter": Field(0.05, "Noise in a restarted row, which keeps a block's rows independent.", least=0.01),
    "eval.path": Field(
        "", "A store or array files to evaluate on. Empty holds out a fair sample of the data.", may_change=True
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
        0,
        "How many dictionaries to export before the end: at half of the run, at a quarter, and so on.",
        most=20,
        may_change=True,
    ),
    "log.every_steps": Field(20, "Steps between lines of metrics. A line sums over them.", least=1, may_change=True),
    "log.wandb_project": Field(
        "", "Also send the config and metrics to this Weights & Biases `project` or `entity/project`.", may_change=True
    ),
    "mesh.data": Field(
        0, "How many devices a batch is divided among. 0 (automatic): all that `mesh.model` leaves.", may_change=True
    ),
    "mesh.model": Field(
        0,
        "How many devices the blocks are divided among. 0 (automatic): as many of one node's as divide G evenly.",
        may_change=True,
    ),
    "kernels.select": _kernel_field("finds each token's top k", "xla", "numba", "pallas"),
    "kernels.energy": _kernel_field("runs the encoder's matmul", "xla", "bfloat16", "numba", "pallas"),
    "kernels.decode": _kernel_field("decodes, and takes the gradient", "dense", "sparse", "numba", "pallas"),
    "kernels.update": _kernel_field("takes the optimiser's step", "xla", "numba", "pallas"),
    "kernels.dtype": Field(
        "auto",
        "The type of the dictionary's matmuls. `auto` uses 16 bits on hardware where that is faster.",
        choices=("auto", "float32", "bfloat16"),
        may_change=True,
    ),
}


# The values that leave a setting to the dictionary of `train.start_from`.
INHERITED = {"model.kind": "inherited", "model.num_blocks": 0, "model.block_size": 0, "model.k": 0}
SIZES = ("model.num_blocks", "model.block_size", "model.k")
# Anchors would undo what that dictionary has learnt, so a warm start has them only if they are asked for.
_OFF_IN_A_WARM_START = {"train.anchored_until": 0}

# The settings that say how a dictionary is trained, whatever its kind and its sizes.
RECIPE_SECTIONS = ("init", "loss", "optimizer", "threshold", "resample")
RECIPE = ("model.offset", "train.anchored_until", *(key for key in FIELDS if key.split(".")[0] in RECIPE_SECTIONS))


class _Section(ConfigDict):
    """A section of a config that knows which of its fields were given a value, even one that equals the default."""

    def __init__(self, *arguments: Any, **options: Any):
        object.__setattr__(self, "given", set())  # an assignment would make it a field
        super().__init__(*arguments, **options)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self.given.add(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # a copy assigns every field
        self.given.intersection_update(state["given"])


def default_config() -> ConfigDict:
    """Returns every field at its default. It is locked, so that a mistyped key fails where it is written."""
    config = _Section()
    for key, field in FIELDS.items():
        section, _, name = key.rpartition(".")
        if section and section not in config:
            config[section] = _Section()
        (config[section] if section else config)[name] = field.default
    _mark_as_not_given(config, FIELDS)
    return config.lock()


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Returns a config's values by their dotted keys, such as `model.k`."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            flat |= {f"{name}.{key}": leaf for key, leaf in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def given_keys(config: ConfigDict) -> set[str]:
    """Returns the dotted keys that a flag or a program has set. In a plain `ConfigDict`, that is every key."""
    given = set()
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            given |= {f"{name}.{key}" for key in given_keys(value)}
        elif not isinstance(config, _Section) or name in config.given:
            given.add(name)
    return given


def with_settings(config: ConfigDict, settings: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of a config, with these settings. A warm start leaves what was not given to its dictionary."""
    values = flatten(config) | dict(settings)
    not_given = FIELDS.keys() - given_keys(config) - settings.keys()
    if values.get("train.start_from"):
        values |= {key: value for key, value in (INHERITED | _OFF_IN_A_WARM_START).items() if key in not_given}
    copy = from_settings(values)
    _mark_as_not_given(copy, not_given)
    return copy


def load_config(name_or_file: str = "", overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a config, with some of its values changed.

    Args:
        name_or_file: The name of a shipped config, or a Python file that defines `get_config()`.
            By default, it is `recommended`. It is `base` if the overrides set `model.kind` or `model.adaptive`.
        overrides: New values, by their dotted keys. `bsf train --help` lists the keys.

    Example:
        >>> config = load_config("gpt2", {"model.k": 8, "train.tokens": 1e6})
        >>> config.data.layer, config.model.k, config.train.tokens
        (6, 8, 1000000)
    """
    name_or_file = name_or_file or default_name(overrides or {})
    config = _call(name_or_file, "get_config", _as_config)
    if name_or_file in shipped_configs():  # it was written for a random start
        _mark_as_not_given(config, [*SIZES, *RECIPE])
    return with_settings(config, overrides or {})


def default_name(keys: Iterable[str]) -> str:
    """Returns the config of a run that names none, and sets these keys. `recommended` is tuned for one kind alone."""
    return "base" if {"model.kind", "model.adaptive"} & set(keys) else "recommended"


def load_sweep(name_or_file: str) -> list[dict[str, Any]]:
    """Returns the grids of a config's `get_sweep()`, as a list. It is empty if the config has no such function."""

    def as_grids(sweep: Any) -> list[dict[str, Any]]:
        return [dict(grid) for grid in (sweep if isinstance(sweep, list | tuple) else [sweep])]

    return _call(name_or_file, "get_sweep", as_grids)


def shipped_configs() -> dict[str, Path]:
    """Returns the file of each config that `--config=NAME` finds."""
    folder = Path(str(importlib.resources.files("bsf_jax.configs").joinpath("base.py"))).parent
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def batch_settings(config: ConfigDict) -> dict[str, Any]:
    """Returns the settings that decide the tokens of a run's batches, and which devices hold them.

    The layer and the site are not among them, since one pass of the model gives the same tokens at every place.
    """
    settings = data_settings(config) | _settings_under(config, "seed", "mesh.", "train.batch_size")
    return {key: value for key, value in settings.items() if key not in ("data.layer", "data.site")}


def data_settings(config: ConfigDict) -> dict[str, Any]:
    """Returns the settings that decide a run's data. Its length is among them, since a stream is drawn to size."""
    return _settings_under(config, "data.", "eval.path", "eval.tokens", "train.tokens")


def _settings_under(config: ConfigDict, *prefixes: str) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if key.startswith(prefixes)}


def checked(config: ConfigDict) -> ConfigDict:
    """Returns a copy of a config, or raises `BsfError`. The checks that need the data or the devices come later."""
    config = with_settings(config, {})
    data = config.data
    if sum(map(bool, (data.path, data.text, data.images))) != 1:
        raise BsfError("Set one of data.path, for saved activations, and data.text or data.images, for a stream.")
    if not data.path and (not data.model or data.layer < 0):
        raise BsfError("A stream needs data.model, and a data.layer of 0 or more.")
    if not data.path:
        check_count(config.train.tokens, held_out=0 if config.eval.path else config.eval.tokens)
    if data.width and config.model.block_size > data.width:
        raise BsfError(f"model.block_size={config.model.block_size} is more than the data's width, {data.width}.")
    if config.train.tokens < config.train.batch_size:
        raise BsfError(f"train.tokens={config.train.tokens} is less than train.batch_size={config.train.batch_size}.")
    inherited = [key for key, placeholder in INHERITED.items() if config[key] == placeholder]
    if not inherited:
        _check_model(config)
    elif not config.train.start_from:
        key = inherited[0]
        allowed = f"one of {', '.join(_TRAINABLE)}" if FIELDS[key].choices else f"from 1 to {FIELDS[key].most:,}"
        raise BsfError(f"{key} must be {allowed}, not {config[key]}, unless train.start_from gives its value.")
    return config


def check_count(tokens: int, held_out: int = 0) -> None:
    """Raises a `BsfError` unless a harvest or a stream can have this many tokens, beside those that it holds out."""
    if not 0 < tokens <= MAX_TOKENS - held_out:
        raise BsfError(f"A harvest or stream takes from 1 to {MAX_TOKENS - held_out:,} tokens, not {tokens:,}.")


def _check_model(config: ConfigDict) -> None:
    model = config.model
    if model.k > model.num_blocks:
        raise BsfError(f"model.k={model.k} is more than model.num_blocks={model.num_blocks}.")
    if KINDS[model.kind].rule.is_sae and model.block_size != 1:
        latents = f"model.num_blocks={model.num_blocks * model.block_size} and model.k={model.k * model.block_size}"
        raise BsfError(f"An SAE has model.block_size=1. For as many latents as this BSF, also set {latents}.")
    if model.adaptive and (model.kind != "grassmannian" or not 2 <= model.block_size <= 8):
        raise BsfError("model.adaptive needs model.kind=grassmannian, and a model.block_size from 2 to 8.")
    if model.total_dimensions and not (model.adaptive and model.total_dimensions >= model.k):
        raise BsfError(f"model.total_dimensions needs model.adaptive=true, and must be at least model.k={model.k}.")


def inherited_recipe(config: ConfigDict) -> set[str]:
    """Returns the keys of the recipe that a warm start leaves to its dictionary. The recipe comes with the kind."""
    if config.model.kind != INHERITED["model.kind"]:
        return set()
    return set(RECIPE) - given_keys(config) - _OFF_IN_A_WARM_START.keys()


def with_inherited(config: ConfigDict, source: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config's settings. Those that a warm start leaves to its dictionary are taken from `source`."""
    settings = flatten(config) | {key: source[key] for key in inherited_recipe(config) & source.keys()}
    return settings | {key: source[key] for key, placeholder in INHERITED.items() if settings[key] == placeholder}


def parse_count(text: Any) -> int:
    """Reads a whole number, written as 1000000, 1_000_000 or 1e6."""
    number = float(text)
    if not number.is_integer():
        raise ValueError(text)
    return int(number)


def split_paths(paths: str) -> list[str]:
    """Splits a list of paths at its commas, unless the whole is the name of a file."""
    # Unlike Path.exists, lexists is false for a list that is too long to be one file's name.
    return [paths] if os.path.lexists(paths) else [path.strip() for path in paths.split(",") if path.strip()]


def _mark_as_not_given(config: ConfigDict, keys: Iterable[str]) -> None:
    for key in keys:
        section, _, name = key.rpartition(".")
        (config[section] if section else config).given.discard(name)


def _as_config(returned: Any) -> ConfigDict:
    if not isinstance(returned, ConfigDict | Mapping):
        raise TypeError(f"it returned {type(returned).__name__}, and not a ConfigDict")
    return returned


def _call(name_or_file: str, function: str, convert: Callable[[Any], Any]) -> Any:
    """Calls a function of a config's file, and converts what it returns. Any fault in the file is a `BsfError`."""
    shipped = shipped_configs()
    path = shipped.get(name_or_file, Path(name_or_file).expanduser())
    if not path.is_file():
        raise BsfError(f"The config {name_or_file} is neither a file nor one of {', '.join(shipped)}.")
    try:
        return convert(({"get_sweep": list} | runpy.run_path(str(path)))[function]())
    except BsfError:
        raise
    except Exception as error:  # the user's own code may raise anything
        cause = " ".join(str(error).split())
        raise BsfError(f"{function}() in {path} failed: {type(error).__name__}: {cause}") from error


def from_settings(values: Mapping[str, Any]) -> ConfigDict:
    """Returns the default config, with values such as `{"model.k": 8}`."""
    config = default_config()
    config.update_from_flattened_dict({key: _converted(key, value) for key, value in values.items()})
    return config


def _converted(key: str, value: Any) -> bool | int | float | str:
    """Returns a value in its field's type, or raises `BsfError`."""
    if key not in FIELDS:
        guesses = difflib.get_close_matches(key, FIELDS, n=1) + [name for name in FIELDS if name.endswith(f".{key}")]
        hint = f"Did you mean {guesses[0]}?" if guesses else "`bsf train --help` lists the fields."
        raise BsfError(f"The config has no field {key}. {hint}")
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
