"""What a report gives away, found by unpacking it."""

import dataclasses
import itertools

import numpy as np
import pytest

from bsf_jax.analysis import toy_codes
from bsf_jax.analysis.descriptions.describing import describe_by_embedding
from bsf_jax.analysis.toy import toy_embed
from bsf_jax.errors import BsfError
from bsf_jax.report.page import write_report
from bsf_jax.report.quotes import TOKENS_AFTER, TOKENS_BEFORE
from tests.report.planted import HOME, unpacked


@pytest.fixture(scope="module")
def parts(report):
    return unpacked(report)[0]


def quoted(parts):
    """Returns the token at each place, and the places at which excerpts start."""
    tokens, starts = {}, set()
    for part in (content for name, content in parts.items() if name.startswith("quotes-")):
        tokens |= dict(enumerate(part["tokens"], part["firstPlace"]))
        starts |= {part["firstPlace"] + start for start in part["starts"] if start or not part["firstPlace"]}
    return [tokens[place] for place in range(len(tokens))], sorted(starts)


def pages(parts):
    """Returns the page of each block that fires."""
    every = [page for name, content in parts.items() if name.startswith("blocks-") for page in content]
    return {block: page for block, page in enumerate(every) if "points" in page}


def test_it_holds_a_quarter_of_the_text_in_short_excerpts_and_not_their_order(parts, planted):
    tokens, starts = quoted(parts)
    excerpts = [tokens[start:stop] for start, stop in itertools.pairwise([*starts, len(tokens)])]
    assert 0.2 < len(tokens) / planted.num_tokens <= 0.25 and max(map(len, excerpts)) <= 92
    texts = ["".join(excerpt) for excerpt in excerpts]
    assert texts == sorted(texts) and all(text in planted.text[0] for text in texts)
    for page in pages(parts).values():  # nor can the points be strung together: each is known by strength alone
        unquoted = np.array(page["points"]["percents"])[np.cumsum(page["points"]["placeSteps"]) < 0]
        assert (np.diff(unquoted) >= 0).all()


def test_every_quoted_token_is_in_an_example_that_some_block_shows(parts):
    tokens, starts = quoted(parts)
    excerpt_of = np.searchsorted(starts, np.arange(len(tokens)), side="right")
    is_shown = np.zeros(len(tokens), bool)
    for page in pages(parts).values():
        for place in (place for band in page["bands"].values() for place in band["places"]):
            near = slice(max(0, place - TOKENS_BEFORE), place + TOKENS_AFTER + 1)
            is_shown[near] |= excerpt_of[near] == excerpt_of[place]
    assert is_shown.all()


def test_an_example_is_marked_at_its_peak_and_each_block_shows_its_strongest(parts, planted):
    tokens, starts = quoted(parts)
    excerpt_of = np.searchsorted(starts, np.arange(len(tokens)), side="right")
    for block, page in pages(parts).items():
        firing, strongest = planted.firing(block), page["bands"]["Strongest"]
        assert strongest["ranks"][0] == 1 and strongest["strengths"][0] == pytest.approx(firing.norms.max(), abs=0.006)
        assert tokens[strongest["places"][0]] == planted.tokens(firing.rows)[firing.norms.argmax()]
        places, percents = np.cumsum(page["marks"]["placeSteps"]), np.array(page["marks"]["percents"])
        for peak in (place for band in page["bands"].values() for place in band["places"]):
            is_near = (places >= peak - TOKENS_BEFORE) & (places <= peak + TOKENS_AFTER)
            assert percents[is_near & (excerpt_of[places] == excerpt_of[peak])].max() == percents[places == peak]


def test_it_names_no_folder(report, planted):
    everything = unpacked(report)[1]
    assert "tiny-model, layer 6" in everything and "facts.csv" in everything and "a private question" in everything
    assert HOME not in everything and "ada/" not in everything and str(planted.run) not in everything


def test_with_no_passages_it_holds_single_words_only(probe, tmp_path):
    toy = toy_codes()  # whose pairs of words are all common
    descriptions = describe_by_embedding(toy, toy_embed, f"{HOME}/embedder", blocks=3, domains=["law", "food"])
    its_probe = dataclasses.replace(probe, dictionary=toy.dictionary)
    write_report(tmp_path / "report.html", toy, descriptions=descriptions, probe=its_probe, quoted_share=0)
    parts, everything = unpacked(tmp_path / "report.html")
    assert set(parts) == {"index", "words-0", "hits-0", "blocks-0"}
    assert parts["words-0"]["words"] == sorted(word.strip().lower() for word in toy.vocabulary)
    assert "a private question" not in everything and "unanswerable" not in everything and HOME not in everything
    assert "3 of the 4 were scored" in everything and "neither yes nor no" not in everything


def test_a_percentage_is_refused_as_a_share(tmp_path):
    with pytest.raises(BsfError, match="from 0 to 1"):
        write_report(tmp_path / "report.html", toy_codes(), quoted_share=25)
