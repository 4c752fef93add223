import pytest
from helpers import CHROMIUM
from playwright.sync_api import sync_playwright

WINDOW = dict(viewport=dict(width=1300, height=720), offline=True)


@pytest.fixture(scope="package")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="package")
def window(browser):
    """A new tab is quicker than a new window. Marks are stored by folder, so tests do not see each other's."""
    return browser.new_context(**WINDOW)


@pytest.fixture
def visit(browser, window):
    """Opens a folder's page, which must raise no error and ask for nothing but files."""
    pages, faults = [], []

    def open_page(folder, place="", **options):
        page = browser.new_page(**WINDOW | options) if options else window.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url)
        )
        page.goto(f"{(folder / 'index.html').as_uri()}#{place}")
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []
