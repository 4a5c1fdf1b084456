"""The report, in Chromium, for a dictionary that has everything."""

import dataclasses
import io
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy
from PIL import Image
from playwright.sync_api import expect

from bsf_jax.analysis import FAMILIES, Probe, compare_probes, find_manifold, toy_codes
from bsf_jax.errors import BsfError
from bsf_jax.report import figures
from bsf_jax.report.page import write_report
from tests.planted_concepts import BLOCK, planted_classes, planted_number
from tests.planted_text import CLUSTERS, HOSTILE, LINE, RING
from tests.report.planted import DEAD, EMPTY, SMALL, WAR, drawn_codes, results, unpacked, visit

TABS = ("overview", "blocks", "manifolds", "metrics", "probe")


def test_the_first_page_explains_itself_and_leads_to_the_months(browse, report):
    with browse(report) as page:
        for text in ("0.125", "fraction of variance unexplained", "24,000 tokens of 240", "law", "That is 1.7% of"):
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
            # Points of one whole percent of strength are drawn in no set order, so each is matched by its group's mean.
            percents = np.round(100 * firing.norms / firing.norms.max())
            levels = np.unique(percents)
            places = np.array([places[np.sort(percents) == level].mean(0) for level in levels])
            inputs = np.array([[*directions[percents == level].mean(0), 1] for level in levels])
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
        page.locator("#codes .points circle[opacity='0.8']").last.click(force=True)
        expect(page.locator("#picked mark")).to_contain_text("w6x")
        assert page.locator("#picked span").text_content() in planted.text[0]
        with browse(report, page.url.partition("#")[2]) as copy:
            np.testing.assert_array_equal(drawn_codes(copy), drawn_codes(page))
            assert "turn=15,0" in copy.url
            expect(copy.locator("#picked")).to_have_text(page.locator("#picked").text_content())


def test_search_puts_the_best_match_first_and_keeps_other_words_apart(browse, report, planted):
    with browse(report, "search=war") as page:
        assert results(page) == [7, 4]
        expect(page.locator(".also")).to_contain_text("toward")
        firing = planted.firing(7)
        is_word = np.isin(planted.codes.token_ids, WAR)
        recall = is_word[firing.rows].sum() / is_word.sum()
        precision = np.average(is_word[firing.rows], weights=firing.norms**2)
        shown = page.locator("#results .value").first.text_content()
        assert shown == f"{recall * precision:.2g} · {recall:.0%}"
        for query, block in ((" MARCH", 0), ("heron", 9), ("19", 19), *((f"w33x{i}", 33) for i in (0, 11, 23))):
            page.fill("#search", query)
            expect(page.locator("#block h2")).to_have_text(f"Block {block}")
            assert results(page) == [block]
        visit(page, "blocks")
        page.eval_on_selector("#listed", "list => list.scrollTop = 200")
        page.fill("#search", "law")
        expect(page.locator("[data-result-block]")).to_have_count(19)
        assert page.eval_on_selector("#listed", "list => list.scrollTop") == 0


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
        "back=no": [],
        "sort=number&least=58": [SMALL, EMPTY],
    }
    with browse(report) as page:
        for view, blocks in expected.items():
            visit(page, f"blocks&{view}")
            assert results(page) == blocks, view
        visit(page, "blocks&sort=nonsense&block=999&page=-4&axes=9,9,9&camera=x")
        page.select_option("#filters [aria-label=Shape]", "clusters")
        expect(page.locator("#results a > b")).to_have_text([str(CLUSTERS)])


def test_the_map_is_named_and_clickable(browse, report):
    with browse(report, "block=0&map=large", viewport={"width": 1400, "height": 900}) as page:
        names = {name[3:] for name in page.locator("#map text[font-weight='700']").all_text_contents()}
        assert {"law", "art"} <= names  # the blocks of one domain share a direction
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
        assert titles == {f"Block {RING}: ring", f"Block {LINE}: line", f"Block {CLUSTERS}: clusters"}
        expect(page.locator("#manifolds-tab")).to_contain_text("bsf manifolds --templates")


def test_it_works_by_keyboard(browse, report):
    with browse(report) as page:
        page.keyboard.press("/")
        page.keyboard.type("war")
        expect(page.locator("#block h2")).to_have_text("Block 7")
        page.keyboard.press("Enter")
        expect(page.locator("#results > :first-child")).to_be_focused()
        for key in ("ArrowDown", "Enter"):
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

        labels = {
            text.text: text.get("fill") for text in ElementTree.fromstring(saved("Codes of block 5", "SVG")).iter()
        }
        assert labels["Size: strength"] == "#5b6577"
        picture = Image.open(io.BytesIO(saved("Codes of block 5", "PNG"))).convert("L")
        assert picture.width > 1200 and picture.getpixel((0, 0)) == 255 and picture.getextrema()[0] < 60
        visit(page, "metrics")
        assert ElementTree.fromstring(saved("Sizes of blocks", "SVG")).tag.endswith("svg")


def test_text_stays_text(browse, report):
    places = {"block=5": "#block", "block=9": "#block header", "blocks": "#filters", "probe": ".answer"}
    places |= {"overview": "#about-corpus", f"search={HOSTILE}x": "#found"}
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
        expect(page.get_by_alt_text("and its best block")).to_be_visible()
        page.locator("#probe-tab th a", has_text=str(BLOCK)).click()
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
    assert run("report", tmp_path / "codes", "--compare", tmp_path, "--no-passages")[0] == 0
    parts, everything = unpacked(tmp_path / "codes" / "report.html")
    assert "quotes-0" not in parts and str(tmp_path.parent) not in everything
    with browse(tmp_path / "codes" / "report.html", "blocks") as page:
        expect(page.locator("#top")).to_contain_text("70 blocks of 1")
        expect(page.locator("#codes")).to_contain_text("Strength")
        expect(page.locator(".effects dt")).to_have_text(["Promotes", "Suppresses"])


def test_enter_reaches_the_list_before_the_figures_are_drawn(browse, report):
    with browse(report) as page:
        page.evaluate("() => { window.requestAnimationFrame = () => {} }")  # as on a machine that is slow to draw
        page.keyboard.press("/")
        page.keyboard.type("war")
        page.keyboard.press("Enter")
        expect(page.locator("#results > :first-child")).to_be_focused()
