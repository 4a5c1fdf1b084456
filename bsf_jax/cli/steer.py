"""`bsf steer`."""

import argparse
from typing import Any

from bsf_jax.cli import studies
from bsf_jax.cli.arguments import add_model, count_from, finite, refuse, table


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    parser = commands.add_parser("steer", help="move words along their manifold, and generate or measure the effect")
    parser.add_argument("codes", help="a folder from `bsf encode`; with --templates, a dictionary will do")
    studies.add_family(parser, default="months")
    parser.add_argument("--block", type=count_from(0, 2**24), help="by default, the one that `bsf manifolds` chooses")
    parser.add_argument("--strength", type=finite, default=1.0, help="multiplies each move (default: 1)")
    parser.add_argument("--prompt", help="continue this, which holds a member; without it, the effect is measured")
    parser.add_argument("--by", type=finite, default=1.0, help="members to move it by, such as -2.5 (default: 1)")
    parser.add_argument("--tokens", type=count_from(1), default=20, help="to generate (default: 20)")
    add_model(parser)
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)

    from bsf_jax.analysis import find_manifold, load_family
    from bsf_jax.evaluation.steering import measure_steering, steer

    family = load_family(arguments.family, arguments.ring)
    load_model = studies.model_loader(arguments)
    encoded = studies.family_texts(arguments.codes, arguments.templates, load_model)(family)
    model = load_model(encoded.dictionary.site)
    manifold = find_manifold(encoded, family, arguments.latents, arguments.block)
    where = model, encoded.dictionary.site.layer, manifold
    result = {"family": family.name, "blocks": manifold.blocks, "strength": arguments.strength}
    result |= {"labels": manifold.labels, "family_size": len(family.members)}
    if arguments.prompt is None:
        return result | measure_steering(*where, arguments.strength)
    texts = steer(*where, arguments.prompt, arguments.by, arguments.strength, arguments.tokens)
    return result | {"prompt": arguments.prompt, "by": arguments.by} | texts


def format_result(result: dict[str, Any]) -> str:
    members = f"{len(result['labels'])} of the {result['family_size']} {result['family']}"
    title = f"{members}, in block {','.join(map(str, result['blocks']))}, at strength {result['strength']:g}"
    if "prompt" in result:
        return f"{title}.\nAs it is: {result['plain']!r}\nMoved by {result['by']:g}: {result['steered']!r}"
    rows = [[name, f"{way['as_intended']:.1%}", f"{way['kl_elsewhere']:.4f}"] for name, way in result["ways"].items()]
    return f"{title}, over {result['trials']} moves.\n{table(('Move', 'As intended', 'KL elsewhere'), rows)}"
