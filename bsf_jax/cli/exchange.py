"""`bsf export` and `bsf import`."""

import argparse
from typing import Any

from bsf_jax.cli.arguments import count_from, refuse
from bsf_jax.errors import BsfError


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    """Adds both commands and their options."""
    export = commands.add_parser("export", help="write a dictionary or a checkpoint in our format, or in SAELens's")
    export.add_argument("source", metavar="DIR", help="a run's workdir, or a dictionary")
    export.add_argument("--format", choices=("bsf", "saelens"), default="bsf", help="whose format (default: bsf)")
    export.add_argument(
        "--step", type=count_from(1, 2**31), help="export the checkpoint of this step (default: the run's latest state)"
    )
    export.set_defaults(read=_read_ours)

    bring = commands.add_parser("import", help="read a dictionary of SAELens, Gemma Scope, sparsify or the paper")
    bring.add_argument("source", help="a folder, a state dict, or OWNER/REPOSITORY/FOLDER on the Hugging Face Hub")
    bring.add_argument("--model", help="the model that it reads, if its files do not say")
    bring.add_argument(
        "--layer", type=count_from(0), help="the layer that it reads, counted from 0, if its files do not say"
    )
    bring.add_argument(
        "--site",
        choices=("residual", "mlp", "attention"),
        help="which of that block's outputs it reads, likewise; only the residual stream is supported",
    )
    bring.add_argument(
        "--centred", action="store_true", help="it was trained with TransformerLens's center_writing_weights"
    )
    paper = bring.add_argument_group("for the paper's state dicts")
    paper.add_argument("--k", type=count_from(1), help="how many blocks are active for a token (its l0)")
    paper.add_argument("--block-size", type=count_from(1), help="the dimensions of a block (its group_size)")
    scaling = paper.add_mutually_exclusive_group()
    scaling.add_argument("--data", nargs="+", help="raw activations, from which to take its mean and scale")
    scaling.add_argument("--raw", action="store_true", help="its activations were neither centred nor scaled")
    bring.set_defaults(read=_read_theirs, format="bsf")
    for parser in (export, bring):
        parser.add_argument("--out", required=True, help="the folder to write")
    return [export, bring]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    """Reads the dictionary, and writes it to a new folder."""
    refuse(extras)

    from bsf_jax.analysis.dictionary import as_dictionary
    from bsf_jax.formats import dictionary, paths
    from bsf_jax.formats.importers import saelens

    out = paths.to_path(arguments.out)
    is_ours = arguments.format == "bsf"
    written = (dictionary.HEADER, dictionary.TENSORS) if is_ours else (saelens.CONFIG, saelens.WEIGHTS)
    for path in (out, *(out / name for name in written)):
        if path.is_file():
            raise BsfError(f"{path} would be overwritten. Choose another folder.")
    record = arguments.read(arguments)
    write = dictionary.write_dictionary if is_ours else saelens.write
    write(out, record)
    return {"path": str(out), "format": arguments.format, "dictionary": repr(as_dictionary(record))}


def format_result(result: dict[str, Any]) -> str:
    """Returns a line that says what was written."""
    return f"Wrote {result['dictionary']} to {result['path']}."


def _read_ours(arguments: argparse.Namespace) -> Any:
    from bsf_jax.formats.hub import locate
    from bsf_jax.formats.importers import read_any
    from bsf_jax.jobs.workdir import Workdir

    folder = locate(arguments.source)
    step = arguments.step
    if folder.parent.name == "checkpoints" and folder.name.isdigit():
        step = int(folder.name)
        folder = folder.parent.parent
    workdir = Workdir(folder)
    if step is None and (workdir.is_finished or not workdir.record):
        return read_any(folder)

    from bsf_jax.training.checkpoint_export import read_checkpoint

    return read_checkpoint(workdir, step)


def _read_theirs(arguments: argparse.Namespace) -> Any:
    from bsf_jax.formats.hub import locate
    from bsf_jax.formats.importers import Hints, read_any
    from bsf_jax.formats.importers.common import UNCHANGED, not_the_residual

    if arguments.site not in (None, "residual"):
        raise not_the_residual(f"the {arguments.site} output")
    path = locate(arguments.source)
    hints = Hints(
        model=arguments.model,
        layer=arguments.layer,
        is_residual=arguments.site == "residual",
        centred=arguments.centred,
        k=arguments.k,
        block_size=arguments.block_size,
        normalization=UNCHANGED if arguments.raw else None,
    )
    if arguments.data:
        from bsf_jax.data.sources import open_source, whole
        from bsf_jax.encoding.request import fit_to

        source = open_source(arguments.data)
        hints = hints._replace(normalization=fit_to(whole(source)))
        if site := source.site:  # a store of its training data says where it reads
            layer = site.layer if hints.layer is None else hints.layer
            hints = hints._replace(model=hints.model or site.model, layer=layer, is_residual=True)
    return read_any(path, hints)
