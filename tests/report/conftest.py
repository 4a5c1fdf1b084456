import contextlib
import dataclasses
import shutil

import pytest
from playwright.sync_api import sync_playwright

from bsf_jax.analysis import Probe, describe_blocks
from bsf_jax.report.page import write_report
from tests.planted_text import HOSTILE
from tests.report.planted import HOME, ScriptedJudge, as_sae, planted_corpus


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    return planted_corpus(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def described(planted):
    """41 blocks are described, so the judge gives fewer blocks a domain than the documents do."""
    return describe_blocks(planted, ScriptedJudge(), blocks=[3, 9, *range(18, 57)], per_decile=1)


@pytest.fixture(scope="session")
def probe(planted, comparison):
    """It has two tasks."""
    answers = [{"origin": f"{HOME}/facts.csv:2", "tokens": [[HOSTILE, True, 0.9], [" unanswerable", False, None]]}]
    examples = {str(block): [["a private question", "?"]] for block in range(60)}
    labels = {"files": [f"{HOME}/facts.csv"]}
    more = {"answers": answers, "examples": examples, "label": "label", "labels": labels}
    return Probe(planted.dictionary, comparison | more)


@pytest.fixture(scope="session")
def report(planted, described, probe, tmp_path_factory):
    """A report that has every part."""
    reversed_copy = dataclasses.replace(planted.dictionary, frames=planted.dictionary.frames[::-1])
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(path, planted, as_sae(planted), described, probe, reversed_copy)
    return path


@pytest.fixture(scope="module")
def browse():
    """Opens a report in Chromium. On leaving, checks that nothing failed, was fetched, or ran from the corpus."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )

        @contextlib.contextmanager
        def opened(report, view="", **options):
            page = browser.new_page(**options)
            troubles = []
            page.on("pageerror", lambda error: troubles.append(error))
            page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
            page.on("request", lambda request: request.url.startswith("http") and troubles.append(request.url))
            page.goto(f"{report.as_uri()}#{view}")
            page.wait_for_selector("body[data-ready]")
            yield page
            assert not troubles and page.evaluate("window.ran") is None and not page.locator("img[src=x]").count()
            page.close()

        yield opened
