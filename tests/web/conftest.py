import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright holds the thread's event loop while it is open."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_FLAGS)


@pytest.fixture
def page(browser):
    """It fails the test if a script does, if the policy blocks one, or if a request goes astray."""
    context = browser.new_context()
    context.set_default_timeout(60_000)
    page, faults, origins = context.new_page(), [], set()
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    cookies = context.cookies()
    context.close()
    assert (faults, len(origins), cookies) == ([], 1, [])
