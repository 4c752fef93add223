import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from helpers import CHROMIUM
from playwright.sync_api import expect, sync_playwright
from teaching_helpers import tiny_session

from mmseg_vbll.teaching.server import PageServer, listen

# Only a failure waits this long.
expect.set_options(timeout=60_000)


class Served:
    """A real session behind a real server, which can be stopped and started again on its port."""

    def __init__(self, root, backbone):
        self.root, self.backbone, self.port, self.stack = root, backbone, 0, ExitStack()

    def start(self):
        self.session = self.stack.enter_context(tiny_session(self.root, self.backbone))
        sock, ready = self.stack.enter_context(listen(self.port)), threading.Event()
        server = PageServer(self.session, sock, lambda url: ready.set())
        self.port, self.url = sock.getsockname()[1], server.url
        self.running = self.stack.enter_context(ThreadPoolExecutor(1)).submit(server.run, [sock])
        self.stack.callback(server.stop)
        assert ready.wait(60)
        return self

    def stop(self):
        self.stack.close()


@pytest.fixture
def unstarted(tmp_path, tiny_dinov2):
    served = Served(tmp_path, tiny_dinov2.folder)
    yield served
    served.stop()


@pytest.fixture
def served(unstarted):
    return unstarted.start()


@pytest.fixture
def fill_disk(monkeypatch):
    """A function that makes every write fail, and returns one that ends this."""

    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill():
        fsync = os.fsync
        monkeypatch.setattr(os, "fsync", fail)
        return lambda: monkeypatch.setattr(os, "fsync", fsync)

    return fill


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a tab in one window. The page must raise no error, and ask for nothing from elsewhere."""
    windows, faults = [], []

    def open_tab(served, **options):
        if not windows:
            windows.append(browser.new_context(**dict(viewport=dict(width=1000, height=520)) | options))
        page, own = windows[0].new_page(), f"http://127.0.0.1:{served.port}/"
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "dialog", lambda dialog: dialog.accept() if dialog.type == "beforeunload" else faults.append(dialog)
        )
        page.on(
            "request", lambda sent: sent.url.startswith((own, f"blob:{own}", "data:")) or faults.append(sent.url)
        )
        page.goto(served.url)
        expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")
        return page

    yield open_tab
    for window in windows:
        window.close()
    assert faults == []
