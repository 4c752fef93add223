"""Set up each test process. The shared fixtures are in shared_fixtures.py."""

import gc
import os


def pytest_sessionstart(session):
    # The tests' networks are too small to gain from threads, and two workers share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    # xdist's controller runs no test, and its workers would wait while it imported mmseg.
    if not session.config.pluginmanager.has_plugin("dsession"):
        # Imports make many objects and little garbage.
        gc.disable()
        session.config.pluginmanager.import_plugin("shared_fixtures")


def pytest_collection_finish():
    # mmengine collects garbage for every dataset. This keeps the imported libraries' objects out of that.
    gc.freeze()
    gc.enable()
