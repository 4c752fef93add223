"""The configs and masks that `teach` gets from `init`."""

import itertools

import numpy as np
import pytest
import tifffile
from draft_helpers import CLASSES, PALETTE, make_drafts
from folder_helpers import init, write_pairs
from mmseg.registry import DATASETS
from round_helpers import masks_in, scene, write_labelme, write_masks

from mmseg_vbll import apis
from mmseg_vbll.apis.initialisation import teaching_config
from mmseg_vbll.apis.initialisation.exports import find_data
from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.apis.initialisation.teaching_config import config_for_images, config_from_model, find_masks
from mmseg_vbll.errors import DataError
from mmseg_vbll.fitting.initial_model import set_classes
from mmseg_vbll.inference.loading import read_config
from mmseg_vbll.io.annotations.answers import Journal, Stroke
from mmseg_vbll.io.annotations.formats import write_drafts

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


@pytest.mark.parametrize("kind", ["masks", "labelme"])
def test_answers_do_not_hide_the_other_labels_in_their_folder(tmp_path, kind):
    data, taught, names = tmp_path / "data", tmp_path / "taught", ["n0", "n1", "n2"]
    if kind == "masks":
        write_masks(data, names)
    else:
        write_labelme(data / "images", names, {1: "b", 2: "c"})
    journal_of(data, data / "images", "bc").add(Stroke("n0.png", (32, 48), 1, [(7, 5)]))
    with pytest.raises(DataError, match=rf"both answers from `teach` and .*{kind}.* Move answers\.jsonl"):
        apis.init(data, tmp_path / "both.py")

    taught.mkdir()
    (data / "answers.jsonl").rename(taught / "answers.jsonl")
    config = apis.init([data, taught], tmp_path / "both.py", classes=["background=0", "b=1", "c=2"]).config
    masks, expected = masks_in(config, "train") | masks_in(config, "val"), {name: scene(name)[1] for name in names}
    expected["n0"][5, 7] = 2
    assert all(np.array_equal(masks[name], expected[name]) for name in names)


def test_answers_are_read_beside_their_images_drafts_and_an_empty_mask_folder(tmp_path):
    write_masks(tmp_path, ["n0", "n1"])
    journal = journal_of(tmp_path, tmp_path / "images", "ab")
    for name, label in itertools.product(["n0.png", "n1.png"], range(2)):
        (tmp_path / "masks" / name).unlink(missing_ok=True)
        journal.add(Stroke(name, (32, 48), label, [(7, 5 + label)]))
    write_drafts("cvat", tmp_path / "drafts", make_drafts(tmp_path / "new"), CLASSES, PALETTE)
    layout, drafts = find_data(InitOptions(tmp_path))
    assert (layout.annotations.format, drafts) == ("answers", [tmp_path / "drafts"])
