import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright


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
