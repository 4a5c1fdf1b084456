"""Getting about: the address, the list, its controls and the map keep in step, on large screens and small."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.report.planted import DEAD, results, visit

LAPTOP = {"width": 1366, "height": 650}
PHONE = {"width": 420, "height": 800}


@pytest.fixture(scope="module")
def page(browse, report):
    with browse(report, viewport=LAPTOP) as page:
        yield page


def camera(page):
    return np.array(re.search("camera=([^&]*)", page.url)[1].split(","), float)


def test_a_search_starts_without_filters_and_enter_goes_to_its_results(page):
    visit(page, "overview")
    page.click(".tile:has-text('Dead') a")
    expect(page.locator("#block h2")).to_have_text(f"Block {DEAD}")
    page.focus("#search")
    page.evaluate(
        """() => {  // all in one task, so that the list cannot keep up
          search.value = "war";
          search.dispatchEvent(new Event("input"));
          search.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
        }"""
    )
    expect(page.locator("[data-result-block='7']")).to_be_focused()
    assert results(page) == [7, 4] and "use=" not in page.url


def test_a_link_brings_back_no_filter_that_was_cleared(page):
    visit(page, "block=7&shape=line")
    page.click("text=Clear them")
    expect(page.locator("[data-result-block]")).to_have_count(60)
    assert not page.locator("a[href*='shape=']").count()
    page.click(".tokens a")
    expect(page.locator("#found")).to_contain_text("that fire on")
    assert results(page)[0] == 7 and "shape=" not in page.url


def test_a_limit_can_be_typed_while_the_list_follows_the_other(page):
    visit(page, "blocks&sort=number&use=active")
    page.get_by_label("Least number").fill("23")
    page.keyboard.press("Tab")
    page.keyboard.type("2")
    expect(page.locator("#found")).to_contain_text("35 blocks")
    page.keyboard.type("5\n")
    expect(page.locator("[data-result-block]")).to_have_count(3)
    assert results(page) == [25, 24, 23]


def test_the_address_names_only_what_is_shown(page):
    visit(page, "block=99999&region=99&least=x&sort=nonsense&page=9")
    expect(page.locator("#block")).to_contain_text("There is no block “99999”")
    assert page.url.endswith("#blocks&block=99999") and len(results(page)) == 60


def test_a_number_opens_its_block_unless_it_is_quoted(page):
    for query, blocks in (("17", [17, 13]), ("%2317", [17]), ('"17"', [13])):
        visit(page, f"search={query}")
        assert results(page) == blocks
        expect(page.locator("#block h2")).to_have_text(f"Block {blocks[0]}")


def test_the_list_opens_on_words(page):
    visit(page, "blocks&sort=mean")
    assert results(page)[:2] == [16, 7]
    visit(page, "blocks")
    assert results(page)[0] == 7


def test_the_map_zooms_about_its_middle_and_follows_a_region(page):
    visit(page, "block=0&map=large&camera=2,4000,6000")
    page.get_by_label("Zoom in").click()
    np.testing.assert_array_equal(camera(page), [4, 4000, 6000])

    visit(page, "block=0&map=large&camera=9,0,0")
    page.select_option("#filters [aria-label=Region]", "1", force=True)  # whether or not the filters are open
    size = int(re.search(r"(\d+) blocks", page.locator("[aria-label=Region] [value='1']").text_content())[1])
    expect(page.locator("[data-result-block]")).to_have_count(size)
    members = results(page)
    expect(page.locator("#map circle[stroke-width='0.8']")).to_have_count(len(members) + 1)  # and one in the key
    page.press("#map", "+")
    assert camera(page)[0] > 3 and 0 not in members
    page.press("#map", "Enter")
    expect(page.locator("#block h2")).to_have_text(re.compile(f"^Block ({'|'.join(map(str, members))})$"))


def test_dragging_and_the_menus_of_a_plot_change_the_address(page):
    visit(page, "block=8")
    page.locator("#codes").hover(position={"x": 100, "y": 100})
    page.mouse.down()
    page.locator("#codes").hover(position={"x": 160, "y": 80})
    page.mouse.up()
    expect(page).to_have_url(re.compile("block=8&turn=30,-10$"))
    page.get_by_label("Axis across").select_option("2")
    expect(page.get_by_label("up", exact=True)).to_have_value("1")
    assert page.url.endswith("block=8&axes=2,1,3")
    page.click("text=Reset")
    assert page.url.endswith("block=8")


def test_back_returns_to_the_same_scroll_position(page):
    visit(page, "block=6")
    page.locator("#near a").last.scroll_into_view_if_needed()
    page.eval_on_selector("#listed", "list => list.scrollTop = 150")
    tops = "[block.scrollTop, listed.scrollTop, scrollY]"
    before = page.evaluate(tops)
    page.locator("#near a").last.click()
    page.click("nav >> text=Manifolds")
    page.locator("#gallery h3 a").last.scroll_into_view_if_needed()
    in_gallery = page.evaluate("scrollY")
    page.locator("#gallery h3 a").last.click()
    expect(page.locator("#block")).to_be_visible()
    assert before[0] > 300 and in_gallery > 300
    page.go_back()
    expect(page.locator("body")).to_have_attribute("data-ready", re.compile("^#manifolds"))
    assert page.evaluate("scrollY") == in_gallery
    page.evaluate("history.go(-2)")
    expect(page.locator("body")).to_have_attribute("data-ready", "#blocks&block=6")
    assert page.evaluate(tops) == before


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_on_a_small_screen_the_list_and_a_picked_passage_are_in_sight(browse, report, screen):
    with browse(report, "blocks&use=active", viewport=screen) as page:
        for view in ("blocks&use=active&colour=domain", "blocks&use=active&map=large"):
            visit(page, view)
            expect(page.locator("#results a").nth(4)).to_be_in_viewport(ratio=0.9)
        visit(page, "block=6")
        page.press("#codes", "n")
        expect(page.locator("#picked .passage")).to_be_in_viewport(ratio=0.99)
        expect(page.locator("#codes")).to_be_in_viewport(ratio=0.99)
