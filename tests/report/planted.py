"""What the tests of the report share: planted text with a baseline and descriptions, and ways to read a page."""

import base64
import dataclasses
import gzip
import json
import re

import numpy as np

from bsf_jax.formats.codes import Effects
from tests.helpers import random_dictionary
from tests.planted_text import HOSTILE, planted_text

DEAD, EMPTY, SMALL = 57, 58, 59
WAR = [4 * 24, 7 * 24, 7 * 24 + 1]  # the tokens that spell it
HOME = "/home/ada/private"


def planted_corpus(run):
    """Block 4 also fires on "war", half as often as block 7 does, block 10 on "toward", and block 13 on "17".

    Block 16, which is the strongest, fires on punctuation.
    """
    encoded = planted_text()
    codes, frames = encoded.codes, encoded.dictionary.frames.copy()
    frames[EMPTY] = frames[SMALL, 1:] = 0
    is_used = ~np.isin(codes.blocks, (DEAD, EMPTY))
    coordinates = codes.coordinates * np.select([codes.blocks == 7, codes.blocks == 16], [3, 5], 1)[:, None].astype("f")
    codes = dataclasses.replace(
        codes, counts=1 * is_used, blocks=codes.blocks[is_used], coordinates=coordinates[is_used]
    )
    vocabulary = list(encoded.vocabulary)
    vocabulary[7 * 24 : 8 * 24] = [f" army{letter}" for letter in "abcdefghijklmnopqrstuvwx"]
    vocabulary[16 * 24 : 17 * 24] = [" " + "!" * (1 + i) for i in range(24)]
    for token, text in zip([*WAR, 10 * 24, 13 * 24], [" war", " War", " WAR", " toward", " 17"], strict=True):
        vocabulary[token] = text
    tokens = np.broadcast_to(np.array([[1, 5 * 24], [2, 3]]), (60, 2, 2))
    review = dict.fromkeys(("tokens", "merged", "split", "grown", "shrunk", "born", "freed", "blocks", "dimensions"), 3)
    (run / "metrics.jsonl").write_text(f"{json.dumps(review)}\n{json.dumps({'tokens': 9, 'fvu': 0.5})}\n")
    site = dataclasses.replace(encoded.dictionary.site, model=f"{HOME}/tiny-model", revision="local-0")
    return dataclasses.replace(
        encoded,
        dictionary=dataclasses.replace(encoded.dictionary, frames=frames, site=site, metrics={"eval_fvu": 0.125}),
        codes=codes,
        documents=[dataclasses.replace(each, origin=f"{HOME}/{each.origin}") for each in encoded.documents],
        vocabulary=vocabulary,
        effects=Effects(np.tile(np.eye(4)[:2], (60, 1, 1)), tokens, tokens + 4),
        run=run,
    )


def as_sae(encoded):
    """The same text in an SAE, with a latent for each dimension of each block."""
    dictionary = random_dictionary("sae", num_blocks=4 * encoded.num_blocks, width=256)
    codes = dataclasses.replace(
        encoded.codes,
        counts=4 * encoded.codes.counts,
        blocks=(4 * encoded.codes.blocks[:, None] + np.arange(4)).ravel(),
        coordinates=np.abs(encoded.codes.coordinates + 2).reshape(-1, 1),
    )
    return dataclasses.replace(encoded, dictionary=dictionary, codes=codes, effects=None, run=None)


class ScriptedJudge:
    """Stands in for a `Judge`. It gives block 3 no domain, and leaves every tenth prediction unanswered."""

    model = f"{HOME}/judge"

    def ask(self, questions, most_tokens, title):
        answers = list(map(self._answer, questions))
        if title == "Scoring":
            answers[::10] = ["perhaps"] * len(answers[::10])
        return answers

    def _answer(self, question):
        block = int(re.search(r"(?:<<|stem )w(\d+)x", question + "<<w0x")[1])
        if "between << and >>" in question:
            return f"stem w{block}x in " + (f"herons {HOSTILE}" if block == 9 else "software")
        if "Which domain" in question:
            return "none" if block == 3 else ["science", "sport", "arts"][block % 3]
        return "yes" if f"w{block}x" in question.partition("Passage:")[2] else "no"


def unpacked(report):
    """Returns the packed parts of a report by name, and everything that it holds as one text."""
    page = report.read_text()
    packed = re.findall(r'<script id="([\w-]+)" type="application/octet-stream">([^<]*)<', page)
    texts = {name: gzip.decompress(base64.b64decode(content)).decode() for name, content in packed}
    files = [base64.b64decode(url).decode(errors="replace") for url in re.findall(r";base64,([\w+/=]+)", page)]
    return {name: json.loads(text) for name, text in texts.items()}, "\n".join([page, *texts.values(), *files])


def visit(page, view):
    script = "view => { if (location.hash !== `#${view}`) delete document.body.dataset.ready; location.hash = view }"
    page.evaluate(script, view)
    page.wait_for_selector("body[data-ready]")


def results(page):
    return page.eval_on_selector_all("[data-result-block]", "all => all.map(line => +line.dataset.resultBlock)")


def drawn_codes(page):
    """Returns the places of the points of the open block, weakest first."""
    points = page.locator("#codes .points circle")
    points.first.wait_for()
    return np.array(points.evaluate_all("all => all.map(dot => [dot.cx.baseVal.value, dot.cy.baseVal.value])"))
