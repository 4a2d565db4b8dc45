"""A real headless browser: Chromium, or Firefox if `TEST_BROWSER=firefox` is set.

Firefox needs Playwright 1.58: 1.64 sends `emulation.setMediaFeaturesOverride`, which Firefox 157
does not implement.
"""

import os
from pathlib import Path

import pytest

from diagnostics.cli.main import main
from tests.support import needs
from tests.support.views import OFFLINE_FLAGS, save_log

IS_FIREFOX = os.environ.get("TEST_BROWSER") == "firefox"


@pytest.fixture(scope="module")
def browser():
    executable = needs.require_program("firefox-esr" if IS_FIREFOX else "chromium")
    with needs.require_module("playwright.sync_api").sync_playwright() as driver:
        if IS_FIREFOX:  # This channel drives an unpatched Firefox over WebDriver BiDi.
            browser = driver.firefox.launch(channel="moz-firefox", executable_path=executable)
        else:
            browser = driver.chromium.launch(
                executable_path=executable, args=[*OFFLINE_FLAGS, "--disable-gpu"]
            )
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def shared_page(browser):
    """One tab for all the tests of a module, because a new one starts a renderer process."""
    return browser.new_page(offline=True)


@pytest.fixture
def requires_chromium():
    if IS_FIREFOX:
        pytest.skip("in Firefox, Playwright lacks media emulation, CSP messages or cached history")


@pytest.fixture
def browser_errors():
    """Console messages, script errors, dialogs and requests. Any that remain fail the test."""
    errors = []
    yield errors
    assert errors == []


@pytest.fixture
def open_page(shared_page, browser_errors):
    page = shared_page
    url = Path("page.html").absolute().as_uri()
    listeners = {
        "console": lambda message: browser_errors.append(message.text),
        "pageerror": lambda error: browser_errors.append(error),
        "dialog": lambda dialog: browser_errors.append(dialog),
        "request": lambda request: (
            request.url.startswith(url) or browser_errors.append(request.url)
        ),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def open_page(sarif_log, name="a.sarif", *, width=1280):
        """Generate and load the page of `sarif_log`, which is a dictionary or a path."""
        path = save_log(sarif_log, name) if isinstance(sarif_log, dict) else str(sarif_log)
        assert main(["show", path, "--format", "html", "-o", "page.html"]) == 0
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(url)
        assert browser_errors == []  # After a script error, each later step would only time out.
        return page

    yield open_page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
