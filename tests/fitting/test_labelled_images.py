"""`fit` decodes images ahead of the network."""

import shutil
import threading

import pytest
import torch
from helpers import tiny_config

from mmseg_vbll.errors import DataError
from mmseg_vbll.fitting import labelled_images
from mmseg_vbll.fitting.labelled_images import LabelledImages


def training_images(root):
    return LabelledImages(tiny_config(root, root / "unused"), "train")


def before_each_load(images, action):
    load = images._load
    images._load = lambda dataset, index: (action(index), load(dataset, index))[1]


def test_the_order_and_the_random_numbers_do_not_depend_on_which_image_is_ready_first(data_root):
    images, overtaken = training_images(data_root), threading.Event()
    before_each_load(images, lambda index: overtaken.set() if index == 4 else index == 1 and overtaken.wait(30))
    state, loaded = torch.get_rng_state(), list(images)
    assert torch.equal(state, torch.get_rng_state())
    for packed, plain in zip(loaded, images.datasets[0], strict=True):
        assert torch.equal(packed["inputs"], plain["inputs"])
        assert torch.equal(packed["data_samples"].gt_sem_seg.data, plain["data_samples"].gt_sem_seg.data)


@pytest.mark.parametrize(("pixels", "ahead"), [(2**24, 4), (2 * 48 * 64, 2), (10, 1)])
def test_only_a_few_images_are_decoded_while_the_first_is_in_use(data_root, monkeypatch, pixels, ahead):
    monkeypatch.setattr(labelled_images, "_PIXELS_AHEAD", pixels)
    images, loaded, threads = training_images(data_root), [], set(threading.enumerate())
    before_each_load(images, loaded.append)
    iterator = iter(images)
    next(iterator)
    iterator.close()
    assert sorted(loaded) == list(range(1 + ahead))
    assert set(threading.enumerate()) <= threads


def test_a_damaged_file_is_named_in_its_turn(data_root, tmp_path):
    root, seen = shutil.copytree(data_root, tmp_path / "data"), []
    images = training_images(root)
    for name in ("2.png", "3.png"):
        (root / "train" / name).write_bytes(b"damaged")
    with pytest.raises(DataError, match=r"^\S+2\.png cannot be read"):
        for packed in images:
            seen.append(packed)
    assert len(seen) == 2
