"""Generated data and trained models that all tests share, and a quick, isolated mmengine Runner."""

import ast
import functools
import itertools
import random
from types import SimpleNamespace

import mmseg_vbll  # noqa: F401 (mmseg cannot be imported before it)

# isort: split
import numpy as np
import pytest
import torch
from dinov2_helpers import save_tiny_dinov2
from helpers import SPLITS, blocky_pair, save_image, tiny_config
from mmengine.logging import MessageHub
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from mmengine.utils.dl_utils import collect_env
from mmengine.visualization import Visualizer
from mmseg.visualization import SegLocalVisualizer


def _check_syntax(text, **_):
    ast.parse(text)
    return text, False


@pytest.fixture(scope="session", autouse=True)
def _quick_runners():
    """A Runner formats its config with yapf five times, and starts compilers to log their versions.

    That is half of a tiny run's time. Tests in a subprocess, and .ci/smoke, do both.
    """
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmengine.config.config.FormatCode", _check_syntax)
        patch.setattr("mmengine.runner.runner.collect_env", functools.cache(collect_env))
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMSEG_VBLL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _distinct_timestamps():
    """Runners that start in the same second would share a log folder, a logger and a MessageHub."""
    setup_env, numbers = Runner.setup_env, itertools.count()

    def setup_env_and_number(runner, env_cfg):
        setup_env(runner, env_cfg)
        runner._timestamp += f"_{next(numbers):04d}"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "setup_env", setup_env_and_number)
        yield


def _reset_globals():
    """Make a test, or a fixture that several share, independent of what ran before it."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    init_default_scope("mmseg")
    # An earlier Runner's visualiser would write to that Runner's folder, and its MessageHub holds its last step.
    for manager in (Visualizer, SegLocalVisualizer, MessageHub):
        manager._instance_dict.clear()


@pytest.fixture(autouse=True)
def _fresh_globals():
    _reset_globals()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    if fixturedef.scope != "function":
        _reset_globals()


def pytest_runtest_setup(item):
    if item.get_closest_marker("onnx_export") and torch.__version__ < "2.13":
        pytest.skip("exporting needs torch 2.13")


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """Generated images in CamVid's layout."""
    root, rng = tmp_path_factory.mktemp("camvid"), np.random.default_rng(0)
    for split, count in SPLITS.items():
        for index in range(count):
            image, mask = blocky_pair(rng, range(12))
            save_image(image, root / split / f"{index}.png")
            save_image(mask, root / f"{split}annot" / f"{index}.png")
    return root


def _train(data_root, work_dir, variant, **options):
    cfg = tiny_config(data_root, work_dir, variant, **options)
    cfg.dump(work_dir / "config.py")
    Runner.from_cfg(cfg).train()
    return SimpleNamespace(
        config=work_dir / "config.py", checkpoint=work_dir / f"iter_{cfg.train_cfg.max_iters}.pth"
    )


@pytest.fixture(scope="session")
def trained(data_root, tmp_path_factory):
    return _train(data_root, tmp_path_factory.mktemp("het"), "het-vbll")


@pytest.fixture(scope="session")
def trained_stock(data_root, tmp_path_factory):
    return _train(data_root, tmp_path_factory.mktemp("stock"), None)


@pytest.fixture(scope="session")
def learned(data_root, tmp_path_factory):
    """A stock model that has trained long enough to be mostly right."""
    options = {
        "train_cfg.max_iters": 50,
        "optim_wrapper.optimizer.lr": 0.02,
        "default_hooks.checkpoint.interval": 50,
    }
    return _train(data_root, tmp_path_factory.mktemp("learned"), None, **options)


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    return SimpleNamespace(folder=folder, network=save_tiny_dinov2(folder))
