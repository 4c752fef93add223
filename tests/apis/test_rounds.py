"""`fit --add`: further rounds of labels for a model on a frozen backbone."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from dinov2_helpers import short_fits
from helpers import save_image
from PIL import Image
from round_helpers import masks_in, metainfo_in, scene, write_labelme, write_masks
from skimage import measure

from mmseg_vbll import apis
from mmseg_vbll.apis.initialisation.teaching_config import config_for_images
from mmseg_vbll.apis.rounds import next_round
from mmseg_vbll.cli import main
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.fitting.initial_model import FitOptions, set_classes
from mmseg_vbll.io.annotations import Draft, write_drafts
from mmseg_vbll.io.annotations.answers import Journal, Stroke
from mmseg_vbll.models.backbones.dinov2 import Dinov2
from mmseg_vbll.objects.settings import OBJECTS_KEY

OPTIONS = FitOptions("het-vbll", False, False, None)


@pytest.fixture(scope="module", autouse=True)
def _short():
    with short_fits():
        yield


@pytest.fixture(scope="module")
def first(tmp_path_factory, tiny_dinov2, _short):
    """A model of the background and crops, whose masks count weeds as background."""
    root = tmp_path_factory.mktemp("rounds")
    write_masks(root / "data", "abcdef", values=(0, 255, 0))
    apis.init(root / "data", root / "few.py", backbone=str(tiny_dinov2.folder), classes=["background", "crop"])
    return apis.fit(root / "few.py", None, root / "first")


@pytest.fixture(scope="module")
def taught(tmp_path_factory, tiny_dinov2, _short):
    """The folder of a model that has answers on each image of `data`, which lies beside it."""
    data = write_masks(tmp_path_factory.mktemp("answers") / "data", "abcde", values=(0, 255, 0))
    folder, backbone = data.with_name("taught"), str(tiny_dinov2.folder)
    apis.teach(data / "images", folder, answers=data / "masks", count=6, backbone=backbone)
    journal = Journal(folder)
    for name in "abcde":
        journal.add(Stroke(f"{name}.png", (32, 48), int(scene(name)[1][0, 0] == 1), [(0, 0)]))
    return folder


def drafts_in(folder, names, format):
    images = write_masks(folder.with_name("new"), names) / "images"
    drafts = [Draft(name, images / f"{name}.png", (scene(name)[1] > 0).view(np.uint8), None) for name in names]
    write_drafts(format, folder, drafts, ["background", "crop"], [(0, 0, 0), (0, 200, 0)], 0)
    return folder


def added_names(model, *labels, confirm=False):
    data = next_round(model.config, model.checkpoint, labels, OPTIONS, confirm).data
    return {stats.pair.image.stem for stats in data.scanned("train")} - set("abcdef"), data.warnings


@pytest.mark.slow
def test_three_rounds_add_a_class_and_are_compared_on_the_same_images(first, tmp_path, monkeypatch, capsys):
    held, encoded, forward = masks_in(first.config, "val").keys(), [], Dinov2.forward
    monkeypatch.setattr(Dinov2, "forward", lambda *given: encoded.append(1) or forward(*given))
    more = write_masks(tmp_path / "more", ["g", "h", *held], values=(0, 255, 0))
    second = apis.fit(first.config, first.checkpoint, tmp_path / "second", add=more)
    assert len(encoded) == 2 and second.comparison.images == len(held)
    predict = apis.Inferencer(first.config, first.checkpoint)
    labels = np.stack([predict(scene(name)[0])["labels"] for name in held]) == 1
    truth = np.stack([scene(name)[1] for name in held]) == 1
    assert second.comparison.iou["crop"][0] == pytest.approx(
        100 * (labels & truth).sum() / (labels | truth).sum(), abs=1
    )

    weeds = write_labelme(tmp_path / "weeds", "gi", {1: "Crop", 2: "weed"})
    third = tmp_path / "third/config.py"
    assert main(["fit", str(tmp_path / "second"), "--add", str(weeds), "--out", str(third.parent)]) == 0
    printed = capsys.readouterr().out
    assert "may be chance" in printed and not replace(second.comparison, improved=6, worsened=0).may_be_chance
    assert f"same {len(held)} held-out" in printed and f"{second.after.miou:.2f}" in printed
    assert masks_in(third, "val").keys() == held and masks_in(third, "train").keys() == set("abcdefghi") - held
    assert metainfo_in(third).classes == ["background", "crop", "weed"]
    labels = apis.Inferencer(third, third.with_name("model.pth"))(scene("z")[0])["labels"]
    assert (labels == 2).any() and (labels == scene("z")[1])[scene("z")[1] < 2].mean() > 0.9


@pytest.mark.parametrize("format", ["png", "labelme", "coco", "cvat"])
def test_unchanged_drafts_are_no_labels(format, first, tmp_path):
    drafts = drafts_in(tmp_path / "drafts", "gh", format)
    with pytest.raises(DataError, match="unchanged"):
        added_names(first, drafts)
    assert added_names(first, drafts, confirm=True)[0] == set("gh")
    if format == "png":
        mask = Image.open(drafts / "masks/g.png")
        mask.paste(0, (0, 0, 48, 16))
        mask.save(drafts / "masks/g.png")
        names, warnings = added_names(first, drafts)
        assert names == {"g"} and "left out: h." in warnings[0]


@pytest.mark.slow
def test_a_model_of_answers_is_scored_only_on_whole_masks_that_it_never_saw(first, tiny_dinov2, tmp_path):
    images, taught = write_masks(tmp_path / "data", "abc") / "images", tmp_path / "taught"
    journal, cfg = Journal(taught), config_for_images([images / "a.png"], taught, backbone=str(tiny_dinov2.folder))
    journal.set_images(images)
    for label, name in enumerate(["soil", "crop"]):
        journal.set_class(label, name, (9 * label, 70, 200))
        for image in "abc":
            y, x = np.argwhere(scene(image)[1] == label)[3]
            journal.add(Stroke(f"{image}.png", (32, 48), label, [(x, y + 4)]))
    set_classes(cfg, journal.classes, journal.palette)
    cfg.dump(taught / "config.py")
    shutil.copy(first.checkpoint, taught)
    whole = write_labelme(tmp_path / "whole", "abcdefg", {1: "crop"})
    result = apis.fit(taught / "config.py", taught / "model.pth", tmp_path / "out", add=[whole])
    held = masks_in(result.config, "val")
    assert held.keys() <= set("defg") and result.comparison.images == len(held) == 1
    assert metainfo_in(result.config).classes == ["soil", "crop"]
    assert all((mask == (scene(name)[1] == 1)).all() for name, mask in held.items())


def test_masks_and_answers_both_teach_how_to_clean_objects(first, taught):
    of_masks, of_answers = (
        torch.load(path, weights_only=True)["meta"][OBJECTS_KEY]["classes"][1]
        for path in (first.checkpoint, taught / "model.pth")
    )
    smallest = min(np.bincount(measure.label(scene(name)[1] == 1).ravel())[1:].min() for name in "abcdef")
    assert smallest / 8 < of_masks["least_size"] < smallest
    assert of_masks["least_size"] / 4 < of_answers["least_size"] < 4 * of_masks["least_size"]


def test_whole_masks_of_the_taught_images_score_only_the_new_model(taught, tmp_path, capsys):
    assert main(["fit", str(taught), "--add", str(taught.with_name("data")), "--out", str(tmp_path)]) == 0
    train, val = (masks_in(tmp_path / "config.py", split) for split in ("train", "val"))
    assert len(val) == 1 and train.keys() == set("abcde") - val.keys()
    printed = capsys.readouterr().out
    assert "On whole held-out masks" in printed and "earlier model has learned" in printed
    with pytest.raises(ConfigError, match="none is left to calibrate"):
        apis.fit(taught, None, tmp_path / "again")


def test_a_resaved_image_does_not_score_the_model_that_learned_from_it(taught, tmp_path):
    resaved = shutil.copytree(taught.with_name("data"), tmp_path / "resaved")
    for path in (resaved / "images").iterdir():
        Image.open(path).save(path, compress_level=0)
    following = next_round(taught / "config.py", taught / "model.pth", [resaved], OPTIONS, False)
    (held,) = following.data.scanned("val")
    assert held.pair.image in following.learned


def test_a_copy_of_a_taught_folder_has_its_own_answers_on_the_images_that_are_left(taught, tmp_path):
    copy, more = shutil.copytree(taught, tmp_path / "copy"), write_masks(tmp_path / "more", "gh", (0, 255, 0))
    files = copy / "config.py", copy / "model.pth"
    Journal(copy).set_images(tmp_path / "images")
    with pytest.raises(DataError, match="run `mmseg-vbll teach NEW_FOLDER"):
        next_round(*files, [more], OPTIONS, False)
    shutil.copytree(taught.with_name("data") / "images", tmp_path / "images", ignore=lambda *_: ["b.png"])
    following = next_round(*files, [more], OPTIONS, False)
    assert following.learned == [tmp_path / f"images/{name}.png" for name in "acde"]
    assert "b.png" in following.data.warnings[0]


@pytest.mark.slow
def test_a_fit_to_strokes_alone_learns_its_objects_from_its_predictions(tiny_dinov2, tmp_path):
    write_masks(tmp_path / "data", "abcdef")
    for name in "abcdef":
        strokes = np.where(np.arange(32)[:, None] % 8 == 4, scene(name)[1], np.uint8(255))
        save_image(strokes, tmp_path / f"data/masks/{name}.png")
    config = apis.init(tmp_path / "data", tmp_path / "few.py", backbone=str(tiny_dinov2.folder)).config
    saved = torch.load(apis.fit(config, None, tmp_path / "out").checkpoint, weights_only=True)
    # A stroke is one pixel thick, which would give a smoothing of 0.1.
    assert saved["meta"][OBJECTS_KEY]["classes"][1]["smoothing"] > 0.2


@pytest.mark.slow
def test_strokes_beside_whole_masks_are_never_scored(tiny_dinov2, tmp_path):
    write_masks(tmp_path / "data", "abcdef")
    for name in "abc":
        stroke = np.where(np.arange(32)[:, None] == 4, scene(name)[1], np.uint8(255))
        save_image(stroke, tmp_path / f"data/masks/{name}.png")
    config = apis.init(tmp_path / "data", tmp_path / "few.py", backbone=str(tiny_dinov2.folder)).config
    result, ((name, truth),) = apis.fit(config, None, tmp_path / "out"), masks_in(config, "val").items()
    labels = apis.Inferencer(result.config, result.checkpoint)(scene(name)[0])["labels"]
    ious = [((labels == k) & (truth == k)).sum() / ((labels == k) | (truth == k)).sum() for k in range(3)]
    assert result.before is None and result.after.miou == pytest.approx(100 * np.mean(ious), abs=1.5)


@pytest.mark.slow
def test_strokes_on_held_out_masks_do_not_score_their_class(first, tmp_path):
    strokes = write_labelme(tmp_path / "strokes", "abcdef", {2: "weed"}, "point")
    result = apis.fit(first.config.parent, None, tmp_path / "out", add=strokes)
    assert result.comparison.iou["weed"] == (None, None) and result.comparison.iou["crop"][1] > 80
    labels = apis.Inferencer(result.config, result.checkpoint)(scene("z")[0])["labels"]
    assert (labels == 2)[scene("z")[1] == 2].mean() > 0.1


def test_what_cannot_be_continued_is_refused(first, trained_stock, tmp_path):
    more = write_masks(tmp_path / "more", "gh")
    with pytest.raises(ConfigError, match="only by training"):
        apis.fit(trained_stock.config, trained_stock.checkpoint, tmp_path / "out", add=more)
    with pytest.raises(ConfigError, match="has no checkpoint"):
        apis.fit(first.config.parents[1] / "few.py", None, tmp_path / "out", add=more)
    with pytest.raises(DataError, match="cannot be matched by name"):
        apis.fit(first.config.parent, None, tmp_path / "out", add=more)
    (moved := tmp_path / "moved.py").write_text(first.config.read_text().replace("/data'", "/gone'"))
    with pytest.raises(DataError, match="gone/images does not exist"):
        apis.fit(moved, first.checkpoint, tmp_path / "out", add=more)
    assert not (tmp_path / "out").exists()
