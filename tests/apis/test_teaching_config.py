"""The configs and masks that `teach` gets from `init`."""

import numpy as np
import pytest
import tifffile
from folder_helpers import init, write_pairs
from mmseg.registry import DATASETS

from mmseg_vbll.apis.initialisation import teaching_config
from mmseg_vbll.apis.initialisation.teaching_config import config_for_images, config_from_model, find_masks
from mmseg_vbll.fitting.initial_model import set_classes
from mmseg_vbll.inference.loading import read_config
from mmseg_vbll.io.annotations.answers import Journal, Stroke

COLOURS = [(9, 0, 0), (0, 9, 0), (0, 0, 9)]


def journal_of(folder, images, names):
    journal = Journal(folder)
    journal.set_images(images)
    for label, name in enumerate(names):
        journal.set_class(label, name, COLOURS[label])
    return journal


def masks_of(cfg):
    dataset = DATASETS.build(cfg.train_dataloader.dataset.to_dict() | dict(pipeline=cfg.test_pipeline))
    samples = (dataset[index]["data_samples"] for index in range(len(dataset)))
    return {sample.img_path[-6:-4]: sample.gt_sem_seg.data[0].numpy() for sample in samples}


def test_bands_are_measured_on_a_sample_of_a_scene_and_a_broken_file_is_passed_over(
    tiny_dinov2, tmp_path, monkeypatch
):
    monkeypatch.setattr(teaching_config, "_SCENE_PIXELS", 4000)
    bands = np.random.default_rng(0).normal([500, 900, 1300, 1700, 2100], 50, (200, 300, 5)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "n0.tif", bands, photometric="minisblack", planarconfig="contig")
    (tmp_path / "bad.png").write_text("no image")
    images = [tmp_path / "bad.png", tmp_path / "n0.tif"]
    cfg = config_for_images(images, tmp_path / "taught", backbone=str(tiny_dinov2.folder))
    assert cfg.test_pipeline[0].mean == pytest.approx(bands.mean((0, 1)), abs=5)
    assert cfg.model.backbone.pixels_per_patch == 8 and cfg.val_dataloader is None

    journal_of(tmp_path / "taught", tmp_path, "abc").add(Stroke("n0.tif", (200, 300), 2, [(7, 5)]))
    set_classes(cfg, "abc", COLOURS)
    mask = masks_of(cfg)["n0"]
    assert mask[5, 7] == 2 and (mask != 255).sum() == 1 and cfg.model.decode_head.num_classes == 3


def test_answers_correct_a_models_masks_and_add_a_class(tiny_dinov2, tmp_path):
    masks = write_pairs(tmp_path / "data", values=(0, 255))
    cfg = read_config(init(tmp_path / "data", backbone=str(tiny_dinov2.folder)).config)
    name = next(iter(masks_of(cfg)))
    journal = journal_of(tmp_path / "taught", tmp_path / "data/images", ["sea", "ship", "buoy"])
    cfg = config_from_model(cfg, tmp_path / "taught")
    set_classes(cfg, journal.classes, journal.palette)
    assert np.array_equal(masks_of(cfg)[name], masks[name])
    journal.add(Stroke(f"{name}.png", (32, 48), 2, [(7, 5)]))
    masks[name][5, 7] = 2
    assert np.array_equal(masks_of(cfg)[name], masks[name])


def test_masks_are_found_with_their_classes(tmp_path):
    write_pairs(tmp_path, masks="masks/{}_mask.png", values=(0, 40, 90))
    images = sorted((tmp_path / "images").iterdir())
    spec, masks = find_masks(images, tmp_path / "masks")
    assert spec.classes == ["class_0", "class_40", "class_90"]
    assert masks == {image: tmp_path / f"masks/{image.stem}_mask.png" for image in images}
