"""What the commands that study codes share."""

import argparse
import functools
import os
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bsf_jax.cli.arguments import count_from, request_in
from bsf_jax.errors import BsfError

DESCRIPTIONS = "descriptions.json"


def add_family(parser: argparse.ArgumentParser, **options: Any) -> None:
    known = "months, weekdays, numbers, number-words, years, colours"
    parser.add_argument("--family", help=f"{known}, or a file with a member on each line", **options)
    parser.add_argument("--ring", action="store_true", help="the file's last member leads back to its first")
    parser.add_argument("--templates", action="store_true", help="put the members in sentences, in place of the corpus")
    parser.add_argument("--latents", type=count_from(2, 64), default=4, help="of an SAE, to take together (default: 4)")


def add_judge(parser: argparse.ArgumentParser, required: bool) -> None:
    judge = parser.add_argument_group("the judge")
    judge.add_argument(
        "--endpoint", required=required, help="an OpenAI-compatible URL, which is sent some of your text"
    )
    judge.add_argument("--judge", required=required, metavar="MODEL", help="the model to ask there")
    judge.add_argument("--api-key-env", metavar="NAME", help="the variable that holds its key; by default none is sent")
    judge.add_argument("--concurrency", type=count_from(1, 1024), default=8, help="calls at once (default: 8)")


def judge_in(arguments: argparse.Namespace, codes: str, model: str | None = None) -> Any:
    from bsf_jax.analysis import Judge
    from bsf_jax.formats import paths

    if not (arguments.endpoint and arguments.judge):
        raise BsfError("A judge needs both --endpoint and --judge.")
    if paths.is_remote(codes):
        raise BsfError("The judge's answers are kept beside the codes, so copy those to a disk first.")
    is_openai = urllib.parse.urlsplit(arguments.endpoint).hostname == "api.openai.com"
    name = arguments.api_key_env or ("OPENAI_API_KEY" if is_openai else "")
    if name and not os.environ.get(name):
        raise BsfError(f"The variable {name} is not set. It should hold the judge's key.")
    cache = Path(codes).expanduser() / "answers.jsonl"
    return Judge(arguments.endpoint, model or arguments.judge, cache, os.environ.get(name), arguments.concurrency)


def model_loader(arguments: argparse.Namespace) -> Callable[[Any], Any]:
    """A function from a dictionary's site to its model, which is loaded when first needed, and once."""

    @functools.cache
    def load(site: Any) -> Any:
        from bsf_jax.encoding.request import model_of

        codes = arguments.codes if isinstance(arguments.codes, str) else arguments.codes[0]
        return model_of(site, request_in(arguments).for_run_of(codes))

    return load


def open_codes(path: str, load_model: Callable[[Any], Any]) -> Any:
    """With raw activations: from the store, or else from the model."""
    from bsf_jax.analysis import load_codes

    if (encoded := load_codes(path)).residuals:
        return encoded

    from bsf_jax.encoding.texts import with_residuals

    return with_residuals(encoded, lambda: load_model(encoded.dictionary.site))


def family_texts(path: str, from_templates: bool, load_model: Callable[[Any], Any]) -> Any:
    """A function from a family to the encoded text in which to look for it."""
    if not from_templates:
        encoded = open_codes(path, load_model)
        return lambda family: encoded

    from bsf_jax.analysis import load_dictionary
    from bsf_jax.encoding.texts import encode_templates

    dictionary = load_dictionary(path)
    return functools.partial(encode_templates, dictionary, load_model(dictionary.site))


def saved(codes: str, name: str) -> Any:
    """What an earlier command left beside the codes, or None."""
    from bsf_jax.formats import files, paths

    path = paths.to_path(codes) / name
    return files.read_json(path) if path.exists() else None


def save_figure(figure: Any, path: str) -> None:
    from bsf_jax.formats import files, paths
    from bsf_jax.report.drawing import as_png

    paths.make_folder((target := paths.to_path(path)).parent)
    with files.replacing(target) as partial:
        partial.write_bytes(as_png(figure))


def png_path(text: str) -> str:
    if not text.lower().endswith(".png"):
        raise argparse.ArgumentTypeError("must end in .png")
    return text
