"""The report, in Chromium."""

import shutil

import numpy as np
import pytest
import scipy
from playwright.sync_api import expect, sync_playwright

from bsf_jax.analysis import Probe, find_manifold, map_blocks
from bsf_jax.analysis.families import FAMILIES
from bsf_jax.errors import BsfError
from bsf_jax.report import figures
from bsf_jax.report.page import write_report
from tests.planted_text import HOSTILE, planted_text


@pytest.fixture(scope="module")
def planted():
    return planted_text()


@pytest.fixture(scope="module")
def report(planted, comparison, tmp_path_factory):
    described = {"explainer": HOSTILE, "blocks": [{"block": 9, "description": f"herons {HOSTILE}", "domain": None}]}
    answers = [{"origin": HOSTILE, "tokens": [[HOSTILE, True, 0.9], ["masked", False, None]]}]
    probe = Probe(planted.dictionary, comparison | {"answers": answers})
    write_report(path := tmp_path_factory.mktemp("report") / "report.html", planted, planted, described, probe)
    return path


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def page(browser, report):
    page, troubles = browser.new_page(), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("request", lambda request: request.url.startswith("http") and troubles.append(request.url))
    page.goto(report.as_uri())
    page.wait_for_selector("body[data-ready]")
    yield page
    assert not troubles and page.evaluate("window.ran") is None and not page.locator("img[src=x]").count()
    page.close()


def test_the_gallery_is_up_front_and_leads_to_its_block(page):
    expect(page.locator("main:visible h3").first).to_contain_text("Months")
    page.locator("main:visible a").first.click()
    expect(page.locator("#block h3")).to_contain_text("Block 0")
    marked = page.locator("#block .passage span")
    assert {text.strip() for text in marked.all_text_contents()} <= set(FAMILIES["months"].labels)
    assert (
        len({style.split()[2] for style in marked.evaluate_all("spans => spans.map(s => s.style.background + ' ')")})
        > 8
    )
    page.locator("#near a").first.click()
    assert int(page.url.rpartition("=")[2]) % 3 == 0


def test_search_by_token_and_description(page):
    for query, block in (("MARCH", "0"), ("heron", "9"), ("17", "17")):
        page.fill("#search", query)
        expect(page.locator("#results b").first).to_have_text(block)


def test_the_map_is_clickable_and_codes_name_their_tokens(page, planted):
    page.click("nav >> text=Blocks")
    places, box = map_blocks(planted.dictionary), page.locator("#map").bounding_box()
    distances = scipy.spatial.distance.cdist(places, places) + 99 * np.eye(60)
    assert (distances.argmin(1) % 3 == np.arange(60) % 3).all()
    x, y = (places[block := int(distances.min(1).argmax())] - places.min(0)) / np.ptp(places, axis=0)
    page.mouse.click(box["x"] + (0.06 + 0.88 * x) * box["width"], box["y"] + (0.94 - 0.88 * y) * box["height"])
    expect(page.locator("#block h3")).to_contain_text(f"Block {block} ")
    _, _, xs, ys = page.evaluate(f"pageOf({block})")["points"]
    box = page.locator("#codes").bounding_box()
    page.mouse.move(box["x"] + (0.5 + 0.0044 * xs[0]) * box["width"], box["y"] + (0.5 - 0.0044 * ys[0]) * box["height"])
    expect(page.locator("#tip")).to_contain_text("of the peak")


def test_text_stays_text(page, report):
    for place, where in (("block=5", "#block"), ("block=9", "#block"), ("blocks", "#legend"), ("probe", ".answer")):
        page.goto(f"{report.as_uri()}#{place}")
        expect(page.locator(where)).to_contain_text(HOSTILE)


def test_only_a_report_is_overwritten(planted, tmp_path):
    (tmp_path / "mine.html").write_text("<p>mine")
    with pytest.raises(BsfError, match="not a report"):
        write_report(tmp_path / "mine.html", planted)


def test_a_notebook_can_show_the_figures(planted):
    for figure in (
        figures.block_figure(planted, 5),
        figures.manifolds_figure([find_manifold(planted, FAMILIES["months"])]),
    ):
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_the_command_takes_an_sae(run, store, tmp_path):
    from tests.commands import train_flags

    shape = {"model__kind": "sae", "model__block_size": 1, "model__num_blocks": 70}
    assert run("train", *train_flags(store.folder, tmp_path, **shape))[0] == 0
    assert run("encode", tmp_path, "--out", tmp_path / "codes")[0] == 0
    assert run("report", tmp_path / "codes")[0] == 0
    assert "70 blocks of 1" in (tmp_path / "codes" / "report.html").read_text()
