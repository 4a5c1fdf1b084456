"""What the page says in words and numbers, against the codes."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect

from bsf_jax.analysis import Probe
from bsf_jax.analysis.measures.domains import cluster, document_domains, domain_enrichment, judged_domains
from bsf_jax.report.domains import labellings
from bsf_jax.report.gallery import Gallery
from bsf_jax.report.page import write_report
from bsf_jax.report.regions import find_regions
from tests.report.planted import WAR, as_sae, results, visit


@pytest.fixture(scope="module")
def page(browse, report):
    with browse(report) as page:
        yield page


def test_descriptions_are_counted_as_what_they_are(page, described):
    visit(page, "metrics")
    low, high = described["score"]["interval"]
    # Each block is asked about 20 passages with its own description, and again with another's.
    for text in (
        "41 of the 59 blocks",
        "40 of those have",
        "41 of the 41 were scored",
        f"{2 * 41 * 20 // 10} of its answers",
    ):
        expect(page.locator("#about-descriptions")).to_contain_text(text)
    expect(page.locator("#about-descriptions")).to_contain_text(f"interval {low:.3f} to {high:.3f}")


def test_the_baseline_is_compared_only_on_domains_from_the_same_source(page, planted, described):
    visit(page, "metrics")
    by_documents, by_judge = page.locator(".clustering").all()
    sae = as_sae(planted)
    enrichment = domain_enrichment(sae.dictionary, document_domains(sae))["enrichment"]
    expect(by_documents.locator("tr", has_text="The baseline SAE")).to_contain_text(f"{enrichment:.2f}")
    expect(by_judge.locator("h3")).to_have_text("By domains model-labelled by judge")
    expect(by_judge.locator("tr")).to_have_count(2)

    theirs = {"explainer": "another", "blocks": [], "other_judges": {described["explainer"]: described}}
    _, with_theirs = labellings(planted, described, sae, theirs)
    assert with_theirs.baseline_clustering == cluster(sae, judged_domains(sae, described))


def test_a_search_counts_what_it_lists(page, planted):
    uses = np.isin(planted.codes.token_ids, WAR).sum()
    expected = {
        "war": f"2 blocks: all 2 that fire on “war”, which occurs {uses} times.",  # and not those of "software"
        "war&sort=number&most=5": "1 block: 1 of the 2 that fire on “war”",
        "software": "40 blocks: 40 by description.",
        "the great war": "“the great war” is not in the index",
    }
    for query, text in expected.items():
        visit(page, f"search={query}")
        expect(page.locator("#found")).to_contain_text(text)
    assert results(page) == [7, 4]


def test_the_plot_says_how_much_energy_its_own_plane_holds(page, planted):
    firing = planted.firing(0)  # the months: a ring of radius 1, around a centre of length 2
    ring = (firing.coordinates[:, 1:3] ** 2).sum() / (firing.norms**2).sum()
    for view, variation, energy in (("", 100, ring), ("&axes=3,4,1", 0, 1 - ring)):
        visit(page, f"block=0{view}")
        said = page.locator("#codes text", has_text="This view holds").text_content().replace("under 1", "0")
        assert [int(number) for number in re.findall(r"\d+", said)] == pytest.approx([variation, 100 * energy], abs=2)


def test_only_blocks_that_were_tested_are_said_to_be(page):
    visit(page, "manifolds")
    # One block is dead, and another has a single dimension.
    expect(page.locator("#manifolds-tab")).to_contain_text("57 of the 59 blocks were tested, and 3 of those pass")


def test_the_latents_of_an_sae_share_their_shape(planted):
    (months,) = [shape for shape in Gallery.of(as_sae(planted), None).shapes() if shape.get("family")]
    assert sorted(months["blocks"]) == [0, 1, 2, 3] and "Latents" in months["title"]


def test_a_region_is_named_only_by_what_many_of_its_blocks_share():
    places = np.repeat([[0.0, 0], [9, 9]], 200, axis=0) + np.random.default_rng(0).random((400, 2))
    traits = [{"everywhere", f"own {block}"} for block in range(400)]
    for block in range(2):
        traits[block].add("rare")
    for block in range(200, 300):
        traits[block].add("common")
    _, regions = find_regions(places, traits, most=2)
    assert {(region["trait"], region["sharing"]) for region in regions} == {(None, 0), ("common", 100)}


def test_colours_keep_one_meaning(page):
    visit(page, "block=0&colour=domain")
    shape = page.locator("section", has_text="Known manifold").last.locator("circle")
    expect(shape).to_have_count(12)
    assert len({dot.get_attribute("fill") for dot in shape.all()}) == 1  # on this page, hue is direction

    in_key = page.locator("#map text", has_text=re.compile("^law$")).last.locator("xpath=preceding-sibling::*[1]")
    in_list = page.locator("[data-result-block='0'] .swatch")
    style = "(dot, property) => getComputedStyle(dot)[property]"
    assert in_list.evaluate(style, "backgroundColor") == in_key.evaluate(style, "fill")


def test_every_saved_figure_has_a_title_and_a_name_of_its_own(page):
    saved = {}
    for view, wanted in (("probe", "Probes by size"), ("manifolds", "The months"), ("block=3&colour=domain", "Map")):
        visit(page, view)
        page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
        for button in page.locator("main:visible").get_by_label(re.compile(f"Save “{wanted}.* as SVG")).all():
            with page.expect_download() as download:
                button.click()
            assert download.value.suggested_filename not in saved
            saved[download.value.suggested_filename] = download.value.path().read_text()
    assert len(saved) == 2 + 6 + 1  # two tasks, three views of each dictionary, and the map
    for name, source in saved.items():
        words = " ".join(filter(None, map(str.strip, ElementTree.fromstring(source).itertext())))
        assert "From the report on tiny-model, layer 6" in words and name.startswith("tiny-model-layer-6-")
        if "probes-by-size" in name:
            assert "group_lasso" in source and "against" in words
        if "baseline-sae" in name:
            assert "block" not in ElementTree.fromstring(source)[0].text
        if "map" in name:
            assert "block 3" in words and "no domain" in words and "law" in words


def test_a_probe_of_last_tokens_colours_no_other(planted, probe, tmp_path):
    answers = [{"origin": "facts.csv:2", "tokens": [["It", False, 1.0], [" rains", False, 1.0], [".", False, 1.0]]}]
    more = {"answers": answers, "last_token": True, "labels": {"has_spans": False}}
    write_report(tmp_path / "report.html", planted, probe=Probe(probe.dictionary, probe.comparison | more))
    assert re.findall(r"--strength: ([\d.]+)\">", (tmp_path / "report.html").read_text()) == ["0.00", "0.00", "1.00"]
