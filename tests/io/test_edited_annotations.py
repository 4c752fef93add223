"""Exports as converters and people leave them: `init` gives the right classes and masks, or the cause."""

import base64
import io
import json
import shutil

import cv2
import numpy as np
import pytest
from export_helpers import CLASSES, SIZE, TRUTH, WRITERS, coco_content, labels_by_stem, labels_in, photo, write
from folder_helpers import init
from helpers import save_image
from mmengine import Config
from PIL import Image
from pycocotools import mask as coco_mask

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations import find_annotations

COCO, SPLITS = "train/_annotations.coco.json", "train: train/images\nval: valid/images\n"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def assert_whole(root, classes=CLASSES, **options):
    config = init(root, **options).config
    masks = labels_by_stem(config)
    assert Config.fromfile(config).classes == classes and len(masks) == 3
    assert all(np.array_equal(mask, TRUTH) for mask in masks.values())


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    write(path, text.replace(old, new))


@pytest.mark.parametrize(
    ("kind", "file", "text", "names"),
    [
        ("yolo", "data.yaml", SPLITS + "nc: '3'\nnames: [no, yes, 010]", ["no", "yes", "010"]),
        ("yolo", "data.yaml", SPLITS + "test: absent/images\nnc: 2", ["class_0", "class_1"]),
        ("yolo", "classes.txt", "label\n#1 grade\n", ["label", "#1 grade"]),
        ("roboflow", "_classes.csv", "Fronts\nPixel Value;Class\n0;background\n1;name\n2;7", ["name", "7"]),
    ],
)
def test_names_are_read_as_they_are_written(kind, file, text, names, root):
    WRITERS[kind](root)
    (root / "data.yaml").unlink(missing_ok=True)
    for path in [*root.rglob(file)] or [root / file]:
        write(path, text)
    assert_whole(root, ["background", *names])


@pytest.mark.parametrize(
    ("kind", "file", "old", "new"),
    [
        ("labelme", "train/b.json", '"wall"', '"Wall\\u00a0"'),
        ("coco", "valid/_annotations.coco.json", '"window"', '"WINDOW"'),
        ("roboflow", "valid/_classes.csv", "wall", "Wall"),
        ("labelme", "train/b.json", '"imageHeight": 32', '"imageHeight": "32"'),
        ("coco", COCO, '"category_id": 1', '"category_id": "1"'),
    ],
)
def test_another_spelling_changes_nothing(kind, file, old, new, root):
    WRITERS[kind](root)
    edit(root / file, old, new)
    masks = labels_in(root)
    assert find_annotations(root).classes == CLASSES and len(masks) == 3
    assert all(np.array_equal(mask, TRUTH) for mask in masks.values())


@pytest.mark.parametrize(
    ("kind", "file", "old", "new", "cause"),
    [
        ("labelme", "train/b.json", '"wall"', "null", r"b\.json has a class with an empty or null name"),
        ("coco", COCO, '"window"', '"win\\ndow"', r"coco\.json has the class name .* unprintable"),
        ("yolo", "data.yaml", "window", "~", r"data\.yaml has a class with an empty or null name"),
        ("yolo", "data.yaml", "valid/", "vaild/", r"vaild/images for val, which does not exist, while .*c\.txt"),
    ],
)
def test_a_bad_name_is_refused(kind, file, old, new, cause, root):
    WRITERS[kind](root)
    edit(root / file, old, new)
    with pytest.raises(DataError, match=cause):
        init(root)


def test_a_title_never_shifts_yolos_names(root):
    WRITERS["yolo"](root)
    (root / "data.yaml").unlink()
    write(root / "classes.txt", "Building fronts\nwall\nwindow\n")
    with pytest.raises(DataError, match="'Building fronts', may be a title"):
        init(root)


def test_a_label_file_with_another_name_is_matched_or_refused(root):
    WRITERS["yolo"](root)
    (root / "train/labels/a.txt").rename(root / "train/labels/A.TXT")
    (root / "train/labels/b.txt").rename(root / "train/labels/b.jpg.txt")
    assert_whole(root)
    (root / "train/labels/b.jpg.txt").rename(root / "train/labels/b (1).txt")
    with pytest.raises(DataError, match=r"b\.txt does not exist, while .*b \(1\)\.txt matches no image"):
        init(root)
    (root / "train/labels/A.TXT").unlink()
    with pytest.raises(DataError, match=r"a\.txt does not exist"):
        init(root)


def test_yolo_polygons_traced_from_a_mask_give_that_mask(root):
    WRITERS["yolo"](root)
    mask = np.zeros((64, 96), np.uint8)
    mask[10:20, 10:20], mask[31:33, 46:96] = 1, 1
    cv2.circle(mask, (30, 50), 13, 1, -1)
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    lines = ["0 " + " ".join(f"{share:.6f}" for share in (points / [96, 64]).ravel()) for points in contours]
    write(root / "train/labels/a.txt", "\n".join(lines))
    assert np.array_equal(labels_in(root, size=mask.shape)["train/a"], mask)


def test_coco_polygons_are_pycocotools_own_and_an_empty_image_needs_no_size(root):
    WRITERS["coco"](root)
    content = coco_content(["a.jpg", "b.jpg"])
    parts = np.random.default_rng(0).uniform(-9, 55, (3, 10)).tolist()
    content["annotations"] = [dict(image_id=0, category_id=1, segmentation=parts)]
    content["images"][1].update(height=None, width=None)
    write(root / COCO, content)
    masks = labels_in(root)
    assert np.array_equal(masks["train/a"], coco_mask.decode(coco_mask.frPyObjects(parts, *SIZE)).max(2))
    assert not masks["train/b"].any()


@pytest.mark.parametrize(
    ("kind", "file", "old"), [("coco", COCO, "b.jpg"), ("labelme", "train/b.json", r"..\\old\\b.jpg")]
)
def test_a_path_that_leads_out_needs_the_flag(kind, file, old, root):
    WRITERS[kind](root)
    (outside := root.parent / "elsewhere").mkdir()
    shutil.move(root / "train/b.jpg", outside)
    edit(root / file, old, "../../elsewhere/b.jpg")
    with pytest.raises(DataError, match=r"leads out of .*--images"):
        init(root)
    assert_whole(root, images=str(outside))


def test_yolos_images_may_lie_elsewhere(root):
    WRITERS["yolo"](root)
    for split in ("train", "valid"):
        shutil.move(root / split / "images", root.parent / "elsewhere" / split)
    with pytest.raises(DataError, match="--images"):
        init(root)
    assert_whole(root, images=str(root.parent / "elsewhere"))


def test_labelmes_older_voc_layout(root):
    write(root / "class_names.txt", "_background_\nwall\nwindow")
    (root / "SegmentationClass").mkdir()
    for name in "abc":
        photo(root / f"JPEGImages/{name}.jpg"), photo(root / f"SegmentationClassVisualization/{name}.jpg")
        np.save(root / f"SegmentationClass/{name}.npy", TRUTH)
        save_image(TRUTH, root / f"SegmentationClassPNG/{name}.png")
    assert_whole(root, ["_background_", "wall", "window"])


def test_a_labelme_mask_far_larger_than_its_image_is_refused(root):
    WRITERS["labelme"](root)
    Image.new("1", (400, 400)).save(patch := io.BytesIO(), "PNG")
    content = json.loads((root / "train/a.json").read_text())
    content["shapes"][0].update(shape_type="mask", mask=base64.b64encode(patch.getvalue()).decode())
    write(root / "train/a.json", content)
    with pytest.raises(DataError, match=r"a\.json .*400×400 is far larger"):
        init(root)
