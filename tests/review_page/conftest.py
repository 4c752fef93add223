import pytest
from helpers import CHROMIUM
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="package")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a folder's page, which must raise no error and ask for nothing but files."""
    pages, faults = [], []

    def open_page(folder, place="", **options):
        page = browser.new_page(**dict(viewport=dict(width=1300, height=720), offline=True) | options)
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
