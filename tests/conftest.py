"""Set up each test process, and what it sees of a GPU. The shared fixtures are in shared_fixtures.py."""

import gc
import os
import re

import pytest


def _asks_for_cuda(config):
    return re.search(r"(?<!not )\bcuda\b", config.option.markexpr) is not None


def pytest_sessionstart(session):
    # The tests' networks are too small to gain from threads, and two workers share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    # The Runner and our commands take any GPU that they see. CUDA reads this once, and subprocesses inherit it.
    if not _asks_for_cuda(session.config):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    # xdist's controller runs no test, and its workers would wait while it imported mmseg.
    if not session.config.pluginmanager.has_plugin("dsession"):
        # Imports make many objects and little garbage.
        gc.disable()
        session.config.pluginmanager.import_plugin("shared_fixtures")
        session.config.pluginmanager.import_plugin("optional_packages")


def pytest_collection_finish():
    # mmengine collects garbage for every dataset. This keeps the imported libraries' objects out of that.
    gc.freeze()
    gc.enable()


def pytest_runtest_setup(item):
    import torch

    if not item.get_closest_marker("cuda"):
        if _asks_for_cuda(item.config):
            pytest.skip("must not see a GPU, so it cannot share a run with the `cuda` tests")
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `pytest -m cuda`")
