"""The report, in Chromium, for a dictionary that has everything."""

import dataclasses
import io
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy
from PIL import Image
from playwright.sync_api import expect

from bsf_jax.analysis import FAMILIES, Probe, compare_probes, find_manifold, toy_codes
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import Effects
from bsf_jax.report import figures
from bsf_jax.report.page import write_report
from tests.planted_concepts import BLOCK, planted_classes, planted_number
from tests.planted_text import CLUSTERS, HOSTILE, LINE, RING, planted_text

DEAD, EMPTY, SMALL = 57, 58, 59
TABS = ("overview", "blocks", "manifolds", "metrics", "probe")


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Block 4 also fires on "war", less than block 7 does, and block 10 on "toward"."""
    encoded = planted_text()
    codes, frames = encoded.codes, encoded.dictionary.frames.copy()
    frames[EMPTY] = frames[SMALL, 1:] = 0
    is_used = ~np.isin(codes.blocks, (DEAD, EMPTY))
    coordinates = codes.coordinates * np.where(codes.blocks == 7, 3, 1)[:, None].astype("f")
    codes = dataclasses.replace(
        codes, counts=1 * is_used, blocks=codes.blocks[is_used], coordinates=coordinates[is_used]
    )
    vocabulary = list(encoded.vocabulary)
    vocabulary[4 * 24], vocabulary[7 * 24], vocabulary[10 * 24] = " war", " War", " toward"
    tokens = np.broadcast_to(np.array([[1, 5 * 24], [2, 3]]), (60, 2, 2))
    run = tmp_path_factory.mktemp("run")
    review = dict.fromkeys(("tokens", "merged", "split", "grown", "shrunk", "born", "freed", "blocks", "dimensions"), 3)
    (run / "metrics.jsonl").write_text(f"{json.dumps(review)}\n{json.dumps({'tokens': 9, 'fvu': 0.5})}\n")
    return dataclasses.replace(
        encoded,
        dictionary=dataclasses.replace(encoded.dictionary, frames=frames, metrics={"eval_fvu": 0.125}),
        codes=codes,
        vocabulary=vocabulary,
        effects=Effects(np.tile(np.eye(4)[:2], (60, 1, 1)), tokens, tokens + 4),
        run=run,
    )


@pytest.fixture(scope="module")
def report(planted, comparison, tmp_path_factory):
    score = {"accuracy": 0.7, "by_decile": [0.7] * 10, "decile_intervals": [[0.6, 0.8]] * 10}
    described = {"explainer": HOSTILE, "scorer": "s", "score": score, "shuffled": score, "unusable": {}}
    described["blocks"] = [{"block": 9, "description": f"herons {HOSTILE}", "domain": None, "score": 0.9}]
    answers = [{"origin": HOSTILE, "tokens": [[HOSTILE, True, 0.9], ["masked", False, None]]}]
    probe = Probe(planted.dictionary, comparison | {"answers": answers})
    reversed_copy = dataclasses.replace(planted.dictionary, frames=planted.dictionary.frames[::-1])
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(path, planted, planted, described, probe, reversed_copy)
    return path


def visit(page, view):
    page.evaluate("view => { delete document.body.dataset.ready; location.hash = view }", view)
    page.wait_for_selector("body[data-ready]")


def results(page):
    return page.eval_on_selector_all("[data-result-block]", "all => all.map(line => +line.dataset.resultBlock)")


def drawn_codes(page):
    """Returns the places of the points of the open block, without those of the key."""
    points = page.locator("#codes circle[opacity='0.75']")
    points.first.wait_for()
    return np.array(points.evaluate_all("all => all.map(dot => [dot.cx.baseVal.value, dot.cy.baseVal.value])"))


def test_the_first_page_explains_itself_and_leads_to_the_months(browse, report):
    with browse(report) as page:
        for text in ("0.125", "fraction of variance unexplained", "24,000 tokens of 240", "law", "1.7%"):
            expect(page.locator("main:visible")).to_contain_text(text)
        page.click("h2:has-text('The months') a")
        expect(page.locator("#block")).to_contain_text("Known manifold: months")
        marks = page.locator("#block mark")
        assert {text.strip() for text in marks.all_text_contents()} <= set(FAMILIES["months"].labels)
        assert len(set(marks.evaluate_all("all => all.map(mark => mark.style.getPropertyValue('--colour'))"))) > 8
        expect(page.locator("#match")).to_contain_text("Block 59 there overlaps it by 1.00")
        expect(page.locator(".effects dd").first).to_contain_text("February")


def test_points_lie_where_the_codes_do_however_the_block_is_turned(browse, report, planted):
    """An orthogonal projection is a linear map with equal singular values. No clamped plot is one."""
    firing = planted.firing(block := int(np.flatnonzero(planted.uses[3:] <= 400)[0]) + 3)  # all its codes are drawn
    directions = firing.coordinates / firing.norms[:, None]
    maps = []
    with browse(report) as page:
        for view in ("", "&turn=40,-25", "&axes=3,4,1"):
            visit(page, f"block={block}{view}")
            page.wait_for_timeout(50)
            places = drawn_codes(page)
            # Points are drawn weakest first, by whole percents.
            in_order = directions[np.argsort(np.round(100 * firing.norms / firing.norms.max()), kind="stable")]
            inputs = np.c_[in_order, np.ones(len(in_order))]
            fitted = np.linalg.lstsq(inputs, places)[0]
            assert np.abs(inputs @ fitted - places).max() < 2
            scales = np.linalg.svd(fitted[:4], compute_uv=False)
            assert scales[1] > 0.98 * scales[0]
            maps.append(fitted[:4] / scales[0])
    assert np.abs(maps[0].T @ maps[2]).max() < 0.02 and np.abs(maps[0] - maps[1]).max() > 0.2


def test_a_point_leads_to_its_passage_and_the_address_holds_the_view(browse, report, planted):
    with browse(report, "block=6") as page:
        drawn_codes(page)
        page.press("#codes", "ArrowRight")
        x, y = drawn_codes(page)[0]
        page.click("#codes", position={"x": x, "y": y})
        word = page.locator("#picked mark").text_content()
        row = int(page.url.rpartition("point=")[2])
        assert row in planted.firing(6).rows and word == planted.tokens([row])[0].strip()
        with browse(report, page.url.partition("#")[2]) as copy:
            np.testing.assert_array_equal(drawn_codes(copy), drawn_codes(page))
            assert "turn=15,0" in copy.url
            expect(copy.locator("#picked")).to_have_text(page.locator("#picked").text_content())


def test_search_puts_the_strongest_first_and_keeps_other_words_apart(browse, report, planted):
    with browse(report, "search=war") as page:
        assert results(page) == [7, 4]
        expect(page.locator(".also")).to_contain_text("toward")
        firing = planted.firing(7)
        is_word = np.array(planted.tokens(firing.rows)) == " War"
        uses = np.isin(planted.codes.token_ids, (4 * 24, 7 * 24)).sum()
        shown = float(page.locator("#results .value b").first.text_content())
        assert shown == pytest.approx(firing.norms[is_word].sum() / uses, abs=0.01)
        for query, block in ((" MARCH", 0), ("heron", 9), ("17", 17), *((f"w33x{i}", 33) for i in (0, 11, 23))):
            page.fill("#search", query)
            expect(page.locator("#block h2")).to_have_text(f"Block {block}")
            assert results(page) == [block]
        visit(page, "blocks")
        page.eval_on_selector("#results", "list => list.scrollTop = 200")
        page.fill("#search", "law")
        expect(page.locator("[data-result-block]")).to_have_count(19)
        assert page.eval_on_selector("#results", "list => list.scrollTop") == 0


def test_back_returns_to_the_block_that_was_showing(browse, report):
    with browse(report) as page:
        page.click("nav >> text=Blocks")
        expect(page.locator("#block h2")).to_have_text("Block 7")
        assert page.url.endswith("block=7")
        page.locator("#near a").first.click()
        expect(page.locator("#block h2")).not_to_have_text("Block 7")
        assert int(page.url.rpartition("=")[2]) % 3 == 1
        page.go_back()
        expect(page.locator("#block h2")).to_have_text("Block 7")


def test_the_list_sorts_and_filters(browse, report, planted):
    expected = {
        "sort=use": np.argsort(-planted.uses, kind="stable").tolist(),
        "sort=use&order=rising&most=0": [DEAD, EMPTY],
        "use=dead": [DEAD],
        "size=0": [EMPTY],
        "size=1&dimensions=1": [SMALL],
        "shape=line": [LINE],
        "shape=known": [RING],
        "sort=description&least=0.5": [9],
    }
    with browse(report) as page:
        for view, blocks in expected.items():
            visit(page, f"blocks&{view}")
            assert results(page) == blocks, view
        visit(page, "blocks&sort=nonsense&block=999&page=-4&axes=9,9,9&camera=x")
        page.select_option("#filters label:has-text('Shape') select", "clusters")
        expect(page.locator("#results a > b")).to_have_text([str(CLUSTERS)])


def test_the_map_is_named_and_clickable(browse, report):
    with browse(report, "block=0&map=large", viewport={"width": 1400, "height": 900}) as page:
        expect(page.locator("#map text[font-weight='700']").first).to_contain_text("·")
        places = {}
        for block in range(12):
            visit(page, f"block={block}&map=large")
            ring = page.locator("#map circle[stroke-width='2.5']").first
            places[block] = [float(ring.get_attribute(name)) for name in ("cx", "cy")]
        distances = scipy.spatial.distance.squareform(scipy.spatial.distance.pdist(list(places.values())))
        assert ((distances + 999 * np.eye(12)).argmin(1) % 3 == np.arange(12) % 3).all()
        page.click("#map", position=dict(zip("xy", places[3], strict=True)))
        expect(page.locator("#block h2")).to_have_text("Block 3")


def test_every_new_manifold_is_in_the_gallery(browse, report):
    with browse(report, "manifolds") as page:
        titles = set(page.locator("#gallery h3").all_text_contents())
        assert titles == {f"Block {RING} ring", f"Block {LINE} line", f"Block {CLUSTERS} clusters"}
        expect(page.locator("#manifolds-tab")).to_contain_text("bsf manifolds --templates")


def test_it_works_by_keyboard(browse, report):
    with browse(report) as page:
        page.keyboard.press("/")
        page.keyboard.type("war")
        expect(page.locator("#block h2")).to_have_text("Block 7")
        for key in ("Enter", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#block h2")).to_have_text("Block 4")
        page.press("#codes", "n")
        expect(page.locator("#picked mark")).to_be_visible()
        page.go_back()
        page.go_back()
        expect(page.locator("#overview-tab")).to_be_visible()


def test_on_a_dark_phone_nothing_overflows_and_figures_save_for_paper(browse, report):
    with browse(report, viewport={"width": 400, "height": 800}, color_scheme="dark") as page:
        for tab in (*TABS, "block=5"):
            visit(page, tab)
            assert page.evaluate("document.documentElement.scrollWidth") <= 400, tab
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(16, 19, 25)"

        def saved(name, kind):
            with page.expect_download() as download:
                page.get_by_label(f"Save “{name}” as {kind}").click()
            return download.value.path().read_bytes()

        labels = {text.text: text.get("fill") for text in ElementTree.fromstring(saved("Codes of block 5", "SVG"))}
        assert labels["Size: strength"] == "#5b6577"
        picture = Image.open(io.BytesIO(saved("Codes of block 5", "PNG"))).convert("L")
        assert picture.width > 1200 and picture.getpixel((0, 0)) == 255 and picture.getextrema()[0] < 60
        visit(page, "metrics")
        assert ElementTree.fromstring(saved("Sizes of blocks", "SVG")).tag.endswith("svg")


def test_text_stays_text(browse, report):
    places = {"block=5": "#block", "block=9": "#block header", "blocks": "#filters", "probe": ".answer"}
    places |= {"overview": "#about-corpus", "metrics": "#metrics-tab", f"search={HOSTILE}x": "#found"}
    with browse(report) as page:
        for view, where in places.items():
            visit(page, view)
            expect(page.locator(where)).to_contain_text(HOSTILE)


@pytest.mark.parametrize("labelled", [planted_classes, planted_number])
def test_a_probe_of_classes_or_of_a_number_leads_to_its_block(browse, labelled, tmp_path):
    data = labelled()
    encoded = dataclasses.replace(toy_codes(), dictionary=data.dictionary, residuals=None)
    write_report(tmp_path / "report.html", encoded, probe=Probe(data.dictionary, compare_probes(data)))
    with browse(tmp_path / "report.html", "probe") as page:
        expect(page.get_by_alt_text("The probe and its best block")).to_be_visible()
        page.locator("#probe-tab h3 a", has_text=str(BLOCK)).click()
        expect(page.locator("#block h2")).to_have_text(f"Block {BLOCK}")


def test_only_a_report_is_overwritten(planted, tmp_path):
    (tmp_path / "mine.html").write_text("<p>mine")
    with pytest.raises(BsfError, match="not a report"):
        write_report(tmp_path / "mine.html", planted)


def test_a_notebook_can_show_the_figures(planted):
    blocks = [figures.block_figure(planted, block) for block in (5, DEAD, SMALL)]
    for figure in (*blocks, figures.manifolds_figure([find_manifold(planted, FAMILIES["months"])])):
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_decades_are_named_as_decades():
    toy = toy_codes()
    years = [f" {year}" for year in range(1903, 2023, 10)]
    manifold = find_manifold(dataclasses.replace(toy, vocabulary=years + toy.vocabulary[12:]), FAMILIES["years"])
    assert "1920s" in [text.get_text() for text in figures.manifolds_figure([manifold]).axes[0].texts]


def test_the_command_takes_an_sae(run, browse, store, tmp_path):
    from tests.commands import train_flags

    shape = {"model__kind": "sae", "model__block_size": 1, "model__num_blocks": 70}
    assert run("train", *train_flags(store.folder, tmp_path, **shape))[0] == 0
    assert run("encode", tmp_path, "--out", tmp_path / "codes")[0] == 0
    assert run("report", tmp_path / "codes", "--compare", tmp_path)[0] == 0
    with browse(tmp_path / "codes" / "report.html", "blocks") as page:
        expect(page.locator("#top")).to_contain_text("70 blocks of 1")
        expect(page.locator("#codes")).to_contain_text("Strength")
        expect(page.locator(".effects dt")).to_have_text(["Promotes", "Suppresses"])
