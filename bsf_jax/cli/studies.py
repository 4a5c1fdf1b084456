"""Flags and loaders that are shared by the commands that study codes."""

import argparse
import functools
import os
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bsf_jax.cli.arguments import add_count, request_in
from bsf_jax.errors import BsfError

DESCRIPTIONS = "descriptions.json"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def add_family(parser: argparse.ArgumentParser, **options: Any) -> None:
    """Adds the flags that name a word family. `options` go to --family."""
    known = "months, weekdays, numbers, number-words, years, colours"
    parser.add_argument(
        "--family", help=f"words with a natural order: {known}, or a file with a member on each line", **options
    )
    parser.add_argument(
        "--ring", action="store_true", help="the family in the file is a cycle: its last member leads back to its first"
    )
    parser.add_argument(
        "--templates",
        action="store_true",
        help="run the model on ten made-up sentences for each member, instead of finding the members in the corpus",
    )
    together = "for an SAE, how many latents to take together in the place of one block"
    add_count(parser, "--latents", 4, together, least=2, most=64)


def add_judge(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that name a judge."""
    judge = parser.add_argument_group("the judge, a language model that is sent passages of your text")
    judge.add_argument("--endpoint", metavar="URL", help="an OpenAI-compatible server")
    judge.add_argument("--judge", metavar="MODEL", help="the model's name on that server")
    judge.add_argument(
        "--api-key-env", metavar="NAME", help="the environment variable that holds the server's key (default: no key)"
    )
    add_count(judge, "--concurrency", 8, "how many requests to make at once", most=1024)


def add_embedder(parser: Any) -> None:
    """Adds the flag that names a sentence-embedding model."""
    explanation = f"the sentence-embedding model: a folder, or a name on the Hub (default: {DEFAULT_EMBEDDER})"
    parser.add_argument("--embedder", metavar="MODEL", help=explanation)


def embedder_in(arguments: argparse.Namespace) -> Any:
    """Loads the sentence-embedding model that the flags name."""
    from bsf_jax.evaluation.embedder import load_embedder

    return load_embedder(arguments.embedder or DEFAULT_EMBEDDER)


def judge_in(arguments: argparse.Namespace, codes: str, model: str | None = None) -> Any:
    """Returns the `Judge` that the flags name, or `model` on the same server. It saves its answers in `codes`."""
    from bsf_jax.analysis import Judge
    from bsf_jax.formats import paths

    if not (arguments.endpoint and arguments.judge):
        raise BsfError("A judge needs both --endpoint and --judge.")
    if paths.is_remote(codes):
        raise BsfError("The judge's answers are saved beside the codes, so copy the codes to a local disk first.")
    address = urllib.parse.urlsplit(arguments.endpoint)
    is_openai = (address.scheme, address.hostname) == ("https", "api.openai.com")
    variable = arguments.api_key_env or ("OPENAI_API_KEY" if is_openai else "")
    key = os.environ.get(variable)
    if variable and not key:
        raise BsfError(f"The variable {variable} is not set. It should hold the judge's key.")
    cache = Path(codes).expanduser() / "answers.jsonl"
    return Judge(arguments.endpoint, model or arguments.judge, cache, key, arguments.concurrency)


def model_loader(arguments: argparse.Namespace) -> Callable[[Any], Any]:
    """Returns a function from a dictionary's site to its language model. A model is loaded once, on first use."""

    @functools.cache
    def load(site: Any) -> Any:
        from bsf_jax.encoding.request import model_of

        codes = arguments.codes if isinstance(arguments.codes, str) else arguments.codes[0]
        return model_of(site, request_in(arguments).for_run_of(codes))

    return load


def open_codes(path: str, load_model: Callable[[Any], Any]) -> Any:
    """Loads codes with access to their raw activations: from their store if it exists, or else from the model."""
    from bsf_jax.analysis import load_codes

    encoded = load_codes(path)
    if encoded.residuals:
        return encoded

    from bsf_jax.encoding.texts import with_residuals

    return with_residuals(encoded, lambda: load_model(encoded.dictionary.site))


def family_texts(path: str, from_templates: bool, load_model: Callable[[Any], Any]) -> Any:
    """Returns a function from a family to the encoded text in which to look for it."""
    if not from_templates:
        encoded = open_codes(path, load_model)
        return lambda family: encoded

    from bsf_jax.analysis import load_dictionary
    from bsf_jax.encoding.texts import encode_templates

    dictionary = load_dictionary(path)
    return functools.partial(encode_templates, dictionary, load_model(dictionary.site))


def saved(codes: str, name: str) -> Any:
    """Returns the JSON file `name` that an earlier command saved beside the codes, or None if there is none."""
    from bsf_jax.formats import files, paths

    path = paths.to_path(codes) / name
    return files.read_json(path) if path.exists() else None


def save_figure(figure: Any, path: str) -> None:
    """Writes a Matplotlib figure as a PNG file."""
    from bsf_jax.formats import files, paths
    from bsf_jax.report.drawing import as_png

    target = paths.to_path(path)
    paths.make_folder(target.parent)
    with files.replacing(target) as partial:
        partial.write_bytes(as_png(figure))


def png_path(text: str) -> str:
    """Checks a flag's value, for argparse."""
    if not text.lower().endswith(".png"):
        raise argparse.ArgumentTypeError("must end in .png")
    return text
