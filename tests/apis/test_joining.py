"""`init` with several sources, and with labels that are only points or strokes."""

import numpy as np
import pytest
from helpers import save_image
from mmengine import Config
from mmseg.registry import DATASETS
from round_helpers import masks_in, metainfo_in, scene, write_labelme, write_masks

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations.answers import Journal, Stroke
from mmseg_vbll.labels.checks import is_sparse

NAMED = ["soil=0", "crop=1", "dead leaf=2"]


@pytest.fixture
def init(tmp_path):
    def run(*data, out="joined.py", **flags):
        return apis.init(data, tmp_path / out, **dict(backbone="none", overwrite=True) | flags)

    return run


def everything(config):
    train, val = masks_in(config, "train"), masks_in(config, "val")
    assert val and not train.keys() & val.keys()
    return train | val


def test_sources_join_by_name_whatever_their_spelling_order_and_background(tmp_path):
    masks = write_masks(tmp_path / "masks", "abcde")
    shapes = write_labelme(tmp_path / "shapes", "fgh", {2: "Dead_Leaf", 1: "CROP"})
    config = str(tmp_path / "joined.py")
    flags = ["--classes", *NAMED, "--background", "soil", "--backbone", "none"]
    assert main(["init", str(shapes), str(masks), "--out", config, *flags]) == 0
    assert metainfo_in(config).classes == ["soil", "CROP", "Dead_Leaf"] and metainfo_in(config).background == 0
    found = everything(config)
    assert sorted(found) == list("abcdefgh") and all((found[name] == scene(name)[1]).all() for name in found)
    assert not apis.check(config).problems


def test_two_sources_of_one_image_give_one_mask_with_the_classes_of_both(init, tmp_path):
    crops = write_labelme(tmp_path / "crops", "abcdef", {1: "crop"})
    result = init(crops, write_labelme(tmp_path / "weeds", "abcdef", {2: "weed"}))
    found = everything(result.config)
    assert len(found) == 6 and all((found[name] == scene(name)[1]).all() for name in found)
    assert sum(report.images for report in result.splits) == 6
    assert any("does not list weed" in warning for warning in result.splits[0].warnings)


def test_later_labels_win_in_train_and_in_val_and_no_held_out_image_is_trained_on(init, tmp_path):
    first = write_masks(tmp_path / "first", "abcdefgh")
    held = masks_in(init(first).config, "val").keys()
    later = write_masks(tmp_path / "later", "abcdefgh", values=(2, 0, 1))
    for name in "abcdefgh":
        (later / f"images/{name}.png").rename(later / f"images/x{name}.png")
        (later / f"masks/{name}.png").rename(later / f"masks/x{name}.png")
    save_image(np.fliplr(scene(min(held))[0]), later / "images/flipped.png")
    save_image(np.fliplr(scene(min(held))[1]), later / "masks/flipped.png")
    config = init(first, later, out="both.py").config
    assert masks_in(config, "val").keys() - {"flipped"} == held
    assert masks_in(config, "train").keys() == set("abcdefgh") - held
    assert all((everything(config)[name] == (scene(name)[1] + 2) % 3).all() for name in "abcdefgh")


def test_a_stated_val_split_takes_its_images_out_of_an_earlier_source(init, tmp_path):
    write_masks(tmp_path / "later/train", "xy")
    write_masks(tmp_path / "later/val", "abc")
    config = init(write_masks(tmp_path / "first", "abcd"), tmp_path / "later").config
    assert sorted(masks_in(config, "val")) == list("abc") and sorted(masks_in(config, "train")) == list("dxy")


def test_what_is_undrawn_is_void_beside_masks_that_name_everything(init, tmp_path):
    masks, shapes = write_masks(tmp_path / "masks", "abcde"), write_labelme(tmp_path / "shapes", "f", {2: "car"})
    streets = init(masks, out="streets.py", classes=["sky=0", "road=1", "car=2"], background="none").config
    config = init(shapes, streets).config
    assert metainfo_in(config).classes == ["car", "sky", "road"] and metainfo_in(config).background is None
    found = everything(config)
    assert (found["f"] == np.where(scene("f")[1] == 2, 0, 255)).all()
    assert (found["a"] == (scene("a")[1] + 1) % 3).all()


def test_unnamed_classes_join_only_where_that_is_certain(init, tmp_path):
    two, three = write_masks(tmp_path / "two", "abcde", (0, 255)), write_masks(tmp_path / "three", "fg")
    config = init(two, write_labelme(tmp_path / "polyps", "h", {1: "polyp"})).config
    assert metainfo_in(config).classes == ["background", "polyp"]
    assert (everything(config)["a"] == scene("a", 2)[1]).all()
    for other in (three, write_labelme(tmp_path / "tools", "i", {1: "polyp", 2: "tool"})):
        with pytest.raises(DataError, match="cannot be matched by name"):
            init(two, other)
    with pytest.raises(ConfigError, match="twice"):
        init(two, two)


@pytest.mark.parametrize("kind", ["point", "line"])
def test_labelmes_points_and_lines_leave_the_rest_void(kind, init, tmp_path):
    root = write_labelme(tmp_path / "data", "abcd", {0: "soil", 1: "crop", 2: "weed"}, kind)
    config = init(root).config
    assert metainfo_in(config).classes == ["crop", "soil", "weed"]
    mask, truth = everything(config)["a"], np.array([1, 0, 2])[scene("a")[1]]
    assert (mask != 255).sum() == 24 * dict(point=1, line=4)[kind] and (mask == truth)[mask != 255].all()
    assert 255 not in everything(init(root, undrawn="background").config)["a"]


def test_lines_of_one_class_are_things_on_a_background(init, tmp_path):
    cracks, more = (write_labelme(tmp_path / names, names, {1: "crack"}, "line") for names in ("abc", "de"))
    assert all(set(mask.flat) == {0, 1} for mask in everything(init(cracks, more).config).values())


def test_whole_masks_are_held_out_before_strokes(init, tmp_path):
    write_labelme(tmp_path / "data", "abcdefghijkl", {0: "background", 1: "crop"}, "line")
    config = init(write_labelme(tmp_path / "data", "yz", {1: "crop"})).config
    assert masks_in(config, "val").keys() <= set("yz")
    assert {name for name, mask in everything(config).items() if 255 not in mask} == set("yz")


def test_strokes_on_a_held_out_image_are_not_trained_on(init, tmp_path):
    strokes = write_labelme(tmp_path / "strokes", "abcdef", {0: "background", 1: "crop"}, "point")
    config = init(strokes, write_labelme(tmp_path / "whole", "abcdef", {1: "crop"})).config
    assert [(mask == (scene(name)[1] == 1)).all() for name, mask in everything(config).items()] == [True] * 6


@pytest.mark.parametrize("order", [1, -1])
def test_strokes_of_a_new_class_stay_strokes_in_a_background_that_may_hide_more(order, init, tmp_path):
    strokes = write_labelme(tmp_path / "strokes", "abcde", {2: "weed"}, "point")
    config = init(
        *[strokes, write_labelme(tmp_path / "whole", "abcde", {1: "crop"})][::order], undrawn="void-beside-strokes"
    ).config
    dataset = DATASETS.build(
        dict(
            Config.fromfile(config).train_dataloader.dataset,
            pipeline=[dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")],
        )
    )
    loaded, weed = dataset[0], metainfo_in(config).classes.index("weed")
    assert loaded["unlisted_classes"] == [weed] and loaded["stroke_pixels"].any()
    assert np.array_equal(loaded["stroke_pixels"], loaded["gt_seg_map"] == weed)


def test_later_jpeg_masks_mean_what_the_first_do(init, tmp_path):
    first, later = (write_masks(tmp_path / names, names, (0, 255)) for names in ("abcde", "f"))
    save_image(255 * scene("f", 2)[1], later / "masks/f.jpg")
    (later / "masks/f.png").unlink()
    named = init(first, out="first.py", classes=["tissue=0", "polyp=255"]).config
    config = init(named, write_labelme(tmp_path / "tools", "g", {2: "tool"}), later).config
    assert metainfo_in(config).classes == ["tissue", "polyp", "tool"]
    assert (everything(config)["f"] == scene("f", 2)[1]).all()


def test_strokes_on_zero_are_asked_about(init, tmp_path):
    for name in "abc":
        write_masks(tmp_path / "data", name)
        save_image(
            np.where(np.arange(32)[:, None] == 4, scene(name)[1] + 1, np.uint8(0)),
            tmp_path / f"data/masks/{name}.png",
        )
    with pytest.raises(DataError, match="add --void 0"):
        init(tmp_path / "data")
    assert (everything(init(tmp_path / "data", void=[0]).config)["a"][4] == scene("a")[1][4]).all()


def test_answers_are_read_alone(init, tmp_path):
    journal = Journal(tmp_path / "taught")
    journal.set_images(write_masks(tmp_path / "data", "abc") / "images")
    for label, name in enumerate(["soil", "weed"]):
        journal.set_class(label, name, (9 * label, 70, 200))
        for image in "abc":
            journal.add(Stroke(f"{image}.png", (32, 48), label, [(label, 3)]))
    config = init(tmp_path / "taught").config
    assert metainfo_in(config).palette == journal.palette
    assert [mask[3, :3].tolist() for mask in everything(config).values()] == [[0, 1, 255]] * 3


def test_a_frozen_model_holds_out_just_the_share(init, tiny_dinov2, tmp_path):
    # Chosen because the hash holds out many of them.
    root = write_masks(tmp_path / "data", [f"pn{index}" for index in range(20)])
    by_hash = masks_in(init(root).config, "val").keys()
    config = init(root, out="few.py", backbone=str(tiny_dinov2.folder)).config
    held = masks_in(config, "val").keys()
    assert len(by_hash) >= 8 and len(held) == 4 and held < by_hash and len(everything(config)) == 20
    write_masks(root, "abcde")
    again = masks_in(init(root, out="few.py", backbone=str(tiny_dinov2.folder)).config, "val")
    assert again.keys() - set("abcde") == held


def test_wide_patches_that_avoid_the_boundaries_are_partial():
    labels, (rows, columns) = np.kron(scene("a")[1], np.ones((2, 2), np.uint8)), np.indices((64, 96)) % 16
    assert is_sparse(np.where((rows < 12) & (columns < 12), labels, 255), 255)
    assert not is_sparse(np.where((rows < 15) & (columns < 15), labels, 255), 255)
    assert not is_sparse(np.where(np.arange(96) < 50, labels, 255), 255)
