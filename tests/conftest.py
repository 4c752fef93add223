import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dinov2_helpers import save_tiny_dinov2
from helpers import SPLITS, blocky_pair, save_image, tiny_config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner

import mmseg_vbll  # noqa: F401 (mmseg cannot be imported before it)


@pytest.fixture(autouse=True)
def _seed_and_scope():
    torch.manual_seed(0)
    init_default_scope("mmseg")


def pytest_configure():
    # The tests' networks are too small to gain from threads, and two workers share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    # Fixtures of a module or a session are made before `_seed_and_scope`.
    init_default_scope("mmseg")
    # mmengine collects garbage for every dataset. This keeps the imported libraries' objects out of that.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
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
