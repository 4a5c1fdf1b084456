"""`bsf export` and `bsf import`."""

import argparse
import re
import shlex
from pathlib import Path
from typing import Any

from bsf_jax.cli.arguments import count_from
from bsf_jax.config import FIELDS
from bsf_jax.errors import BsfError


def add_parsers(commands: Any) -> None:
    """Adds both commands and their options."""
    for parser in (_add_export(commands), _add_import(commands)):
        parser.add_argument("--out", required=True, help="the folder to write")


def _add_export(commands: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser("export", help="write a dictionary for SAELens or for sharing, or from a checkpoint")
    parser.add_argument("source", metavar="DIR", help="a run's workdir, a dictionary, or a folder from `bsf encode`")
    parser.add_argument("--format", choices=("bsf", "saelens"), default="bsf", help="whose format (default: bsf)")
    parser.add_argument(
        "--step", type=count_from(1, 2**31), help="export the checkpoint of this step (default: the run's latest state)"
    )
    sharing = parser.add_argument_group("for sharing")
    add = sharing.add_argument
    add(
        "--share",
        action="store_true",
        help="write a folder that is ready for `hf upload`: add a model card, and leave out local paths and all that "
        "identifies the training data. If DIR is from `bsf encode`, also add each block's top tokens and description",
    )
    add("--model", help="the language model's name on the Hugging Face Hub, if you trained on a local copy of it")
    add("--license", help="the licence to name in the card, by the Hub's id for it, such as mit or apache-2.0")
    add(
        "--keep-training-hashes",
        action="store_true",
        help="keep the hashes by which `bsf eval` skips training documents; they let anyone test for a document",
    )
    parser.set_defaults(run_command=_export)
    return parser


def _add_import(commands: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "import", help="read a dictionary of SAELens, Gemma Scope, sparsify, dictionary_learning or the BSF paper"
    )
    add = parser.add_argument
    add("source", help="a folder, a state dict, or OWNER/REPOSITORY/FOLDER on the Hugging Face Hub")
    add("--model", help="the model that it reads, if its files do not say")
    add("--layer", type=count_from(0), help="the layer that it reads, counted from 0, if its files do not say")
    add(
        "--site",
        choices=FIELDS["data.site"].choices,
        help="if its files do not say: whether it reads the residual stream that leaves that layer, "
        "or what the layer's MLP or attention adds to the stream",
    )
    add("--centred", action="store_true", help="it was trained with TransformerLens's center_writing_weights")
    paper = parser.add_argument_group("for the paper's state dicts")
    paper.add_argument("--k", type=count_from(1), help="how many blocks are active for a token (its l0)")
    paper.add_argument("--block-size", type=count_from(1), help="the dimensions of a block (its group_size)")
    scaling = paper.add_mutually_exclusive_group()
    scaling.add_argument("--data", nargs="+", help="raw activations, from which to take its mean and scale")
    scaling.add_argument("--raw", action="store_true", help="its activations were neither centred nor scaled")
    parser.set_defaults(run_command=_import, format="bsf")
    return parser


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Reads the dictionary, and writes it to a new folder."""
    from bsf_jax.formats.paths import to_path

    out = to_path(arguments.out)
    return {"path": str(out), "format": arguments.format} | arguments.run_command(arguments, out)


def format_result(result: dict[str, Any]) -> str:
    """Says what was written, how to run it in SAELens, and for a shared folder how to upload it."""
    lines = [f"Wrote {result['dictionary']} to {result['path']}."]
    if "program" in result:
        lines.append("By default SAELens also rebuilds BOS and masked tokens, which ruins the loss. Run it like this:")
        lines.append(f"\n{result['program']}")
    if "files" in result:
        upload = shlex.join(["hf", "upload", "OWNER/NAME", result["path"], "."])
        lines.append(f"It holds {', '.join(result['files'])}.")
        lines.append(f"Nothing was uploaded. Read the card, and then publish the folder with: {upload}")
    return "\n".join(lines)


def _export(arguments: argparse.Namespace, out: Path) -> dict[str, Any]:
    from bsf_jax.cli.studies import DESCRIPTIONS, saved
    from bsf_jax.exchange import hub, saelens_export, tools
    from bsf_jax.formats import files, paths
    from bsf_jax.sharing.folder import share
    from bsf_jax.sharing.privacy import public_copy

    license = arguments.license
    if not arguments.share and (arguments.model or license or arguments.keep_training_hashes):
        raise BsfError("--model, --license and --keep-training-hashes are only for --share.")
    if license and not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", license):
        raise BsfError(f"--license must be one of the Hub's ids, such as mit or apache-2.0, not {license}.")
    if arguments.keep_training_hashes and arguments.format != "bsf":
        raise BsfError("--keep-training-hashes needs --format=bsf. SAELens's format has no place for them.")
    source = hub.locate(arguments.source)
    dictionary = _read_state(source, arguments.step)
    result: dict[str, Any] = {}
    if arguments.share:
        dictionary = public_copy(dictionary, arguments.model, arguments.keep_training_hashes)
        share(dictionary, out, arguments.format, license, source, saved(str(source), DESCRIPTIONS))
        result["files"] = paths.names_in(out)
    else:
        files.add_files(out, tools.FORMATS[arguments.format](dictionary))
    if arguments.format == "saelens":
        result["program"] = saelens_export.program(dictionary, repr(str(out)))
    return {"dictionary": repr(dictionary)} | result


def _read_state(folder: Path, step: int | None) -> Any:
    """Reads a finished dictionary, or else the checkpoint of a run that `step` or the folder's name gives."""
    from bsf_jax.exchange.tools import read_any
    from bsf_jax.jobs.workdir import Workdir

    if folder.parent.name == "checkpoints" and folder.name.isdigit():
        step = int(folder.name)
        folder = folder.parent.parent
    workdir = Workdir(folder)
    if step is None and (workdir.is_finished or not workdir.record):
        return read_any(folder)

    from bsf_jax.training.checkpoint_export import read_checkpoint

    return read_checkpoint(workdir, step)


def _import(arguments: argparse.Namespace, out: Path) -> dict[str, Any]:
    from bsf_jax.exchange import hub, model_names, tools, weights
    from bsf_jax.formats import files
    from bsf_jax.formats.normalization import UNCHANGED

    path = hub.locate(arguments.source)
    normalization = UNCHANGED if arguments.raw else None
    site = None
    if arguments.data:
        from bsf_jax.data.sources import open_source, whole
        from bsf_jax.encoding.request import fit_to

        source = open_source(arguments.data)
        normalization = fit_to(whole(source))
        site = source.site
    dictionary = tools.read_any(path, arguments.k, arguments.block_size, normalization)
    if site:  # a store of its training data says where it reads
        dictionary = tools.placed(dictionary, site.model, site.layer, arguments.site or site.kind)
    dictionary = tools.placed(dictionary, arguments.model, arguments.layer, arguments.site)
    if arguments.centred:
        dictionary = weights.with_centred_input(dictionary)
    if dictionary.site and not arguments.model:
        model_names.check_owner(dictionary.site)
    files.add_files(out, tools.FORMATS["bsf"](dictionary))
    return {"dictionary": repr(dictionary)}
