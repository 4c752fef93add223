"""Each format's reader, on files as its tool writes them."""

import base64
import io
import json
import os
import shutil

import numpy as np
import pytest
from export_helpers import (
    CLASSES,
    SIZE,
    TRUTH,
    WRITERS,
    coco_content,
    labelme_content,
    labels_in,
    photo,
    write,
)
from helpers import SHARED, save_image
from PIL import Image
from pycocotools import mask as coco_mask
from rasterio.features import rasterize

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations import find_annotations
from mmseg_vbll.io.annotations.class_names import read_class_file
from mmseg_vbll.labels.label_set import pair_with_annotations


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_classes_splits_and_masks(kind, tmp_path):
    WRITERS[kind](tmp_path)
    annotations, found = find_annotations(tmp_path), labels_in(tmp_path)
    assert (annotations.format, annotations.classes, sorted(found)) == (
        kind,
        CLASSES,
        ["train/a", "train/b", "val/c"],
    )
    assert all(pair.image.is_file() for pair in annotations.pairs)
    assert all(np.array_equal(labels, TRUTH) for labels in found.values())


@pytest.mark.parametrize("compressed", [False, True])
def test_run_lengths_and_crowds_are_their_class(compressed, tmp_path):
    region = np.random.default_rng(0).random(SIZE) < np.linspace(0, 0.2, 48) ** 2 * 9
    flat = np.concatenate([[False], region.ravel("F"), [not region[-1, -1]]])
    counts = np.diff(np.flatnonzero(np.diff(flat)), prepend=0).tolist()
    if compressed:
        counts = coco_mask.encode(np.asfortranarray(region))["counts"].decode()
    content = coco_content(["a.jpg", "empty.jpg"])
    crowd = dict(image_id=0, category_id=2, iscrowd=1, segmentation=dict(size=SIZE, counts=counts))
    content["annotations"] = [*content["annotations"][:2], crowd]
    write(tmp_path / "a.json", content)
    found = labels_in(tmp_path)
    assert np.array_equal(found["train/a"], np.where(region, 2, TRUTH)) and not found["train/empty"].any()

    crowd["segmentation"]["counts"] = counts[:-3]
    write(tmp_path / "a.json", content)
    with pytest.raises(DataError, match=r"a.jpg in .*a.json .* does not fill the image"):
        labels_in(tmp_path)


def test_cocos_own_layout_has_one_name_in_two_splits(tmp_path):
    for split in ("train", "val"):
        photo(tmp_path / f"{split}2017/1.jpg")
        write(tmp_path / f"annotations/instances_{split}2017.json", coco_content(["1.jpg"]))
        write(tmp_path / f"annotations/captions_{split}2017.json", dict(images=[], annotations=[dict(id=1)]))
    found = {split: pair.image.parent.name for split, (pair,) in find_annotations(tmp_path).splits.items()}
    assert found == dict(train="train2017", val="val2017")
    (pair,) = find_annotations(tmp_path / "annotations/instances_val2017.json").pairs
    assert pair.image == tmp_path / "val2017/1.jpg"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c["annotations"][0].update(category_id=9), "category_id 9"),
        (lambda c: c["annotations"][0].update(image_id="x"), "image_id x"),
        (lambda c: c["annotations"][0].update(segmentation=[]), "a box with no outline"),
        (lambda c: c["annotations"][0].update(segmentation=[[0, 0, 1e12, 5, 3, 9]]), "far outside"),
        (lambda c: c["annotations"][0].update(segmentation=[[0, 0, float("nan"), 5, 3, 9]]), "no number"),
        (lambda c: c["annotations"][0].update(segmentation=[[0, 0, 9e5, 5, 3, 9]] * 300), "far outside"),
        (lambda c: c["annotations"][0].update(segmentation=[[0, 0, 1, 5, 3, 9, 2]]), "cannot be read"),
        (lambda c: c["annotations"][0].pop("category_id"), "panoptic"),
        (lambda c: c["images"][0].update(width=10**9), "drawn on 1000000000×32"),
        (lambda c: c["images"].append(c["images"][0]), "two images have one id"),
        (lambda c: c.pop("categories"), "'categories' is missing"),
    ],
)
def test_a_broken_coco_file_is_named_with_the_cause(change, cause, tmp_path):
    content = coco_content(["a.jpg"])
    change(content)
    write(tmp_path / "mine.json", content)
    with pytest.raises(DataError, match=f"mine.json.*{cause}"):
        labels_in(tmp_path)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("coco", "train/_annotations.coco.json"),
        ("yolo", "data.yaml"),
        ("yolo", "train/labels/a.txt"),
        ("labelme", "train/a.json"),
        ("voc", "labelmap.txt"),
        ("roboflow", "train/_classes.csv"),
    ],
)
def test_a_garbled_or_huge_file_is_named(kind, name, tmp_path):
    WRITERS[kind](tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:40] + b"\xff\xfe[")
    with pytest.raises(DataError, match=f"{name} is not UTF-8"):
        labels_in(tmp_path)
    os.truncate(tmp_path / name, 3 * 2**30)
    with pytest.raises(DataError, match=f"{name} has 3,072 MiB"):
        labels_in(tmp_path)


def test_yolo_images_with_no_text_are_background_and_a_part_can_be_read(tmp_path):
    WRITERS["yolo"](tmp_path)
    photo(tmp_path / "train/images/absent.jpg")
    write(tmp_path / "train/labels/b.txt", "\r\n")
    found = labels_in(tmp_path)
    assert not found["train/absent"].any() and not found["train/b"].any() and found["train/a"].any()
    assert list(labels_in(tmp_path / "valid/labels")) == ["val/c"]
    write(tmp_path / "list.txt", "data/train/images/a.jpg\n")
    write(tmp_path / "data.yaml", "train: list.txt\nnames: {1: window, 0: wall}")
    assert list(found := labels_in(tmp_path)) == ["train/a"] and np.array_equal(found["train/a"], TRUTH)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("0 .5 .5 .1 .1", "a box on line 1"), ("2 0 0 1 0 1 1", "class 2"), ("0 4 4 40 4 40 28", "from 0 to 1")],
)
def test_yolo_lines_that_are_no_polygons_are_refused(line, cause, tmp_path):
    WRITERS["yolo"](tmp_path)
    write(tmp_path / "train/labels/a.txt", line)
    with pytest.raises(DataError, match=f"a.txt.*{cause}"):
        labels_in(tmp_path)


@pytest.mark.parametrize(
    ("class_file", "beside", "content", "is_doubted"),
    [
        ("obj.names", "obj.data", "classes = 3\nnames = data/obj.names\n", False),
        ("obj.names", "obj.data", "classes = 2\nnames = data/obj.names\n", True),
        ("classes.txt", "notes.json", dict(categories=[dict(name=n) for n in ("wall", "window", "roof")]), False),
        ("classes.txt", "notes.json", dict(categories=[dict(name=n) for n in ("window", "roof")]), True),
        ("classes.txt", "notes.json", "[", True),
    ],
)
def test_yolos_last_class_may_be_unused_if_a_tool_confirms_it(class_file, beside, content, is_doubted, tmp_path):
    WRITERS["yolo"](tmp_path)
    (tmp_path / "data.yaml").unlink()
    write(tmp_path / class_file, "wall\nwindow\nroof\n")
    write(tmp_path / beside, content)
    assert bool(find_annotations(tmp_path).problems) == is_doubted


def test_labelmes_other_shapes_and_its_special_labels(tmp_path):
    patch = io.BytesIO()
    Image.fromarray(np.eye(3, dtype=np.uint8)).save(patch, "PNG")
    shapes = [
        dict(label="window", shape_type="circle", points=[[30, 16], [36, 24]]),
        dict(label="_background_", shape_type="rectangle", points=[[29, 15], [31, 17]]),
        dict(label="__ignore__", shape_type="rectangle", points=[[0, 28], [47, 31]]),
        dict(
            label="wall",
            shape_type="mask",
            points=[[2, 1], [4, 3]],
            mask=base64.b64encode(patch.getvalue()).decode(),
        ),
    ]
    write(tmp_path / "a.json", labelme_content("a.jpg", shapes))
    write(tmp_path / "labels.txt", "__ignore__\n_background_\nwindow\nwall\nroof\n")
    photo(tmp_path / "a.jpg"), photo(tmp_path / "unseen.jpg")
    annotations = find_annotations(tmp_path)
    assert annotations.classes == ["background", "window", "wall", "roof"]
    assert annotations.unlabelled == [tmp_path / "unseen.jpg"]
    labels = labels_in(tmp_path, [*CLASSES, "roof"])["train/a"]
    radius = np.hypot(*(np.indices(SIZE) - np.array([16, 30])[:, None, None]))
    assert (labels[(radius > 2) & (radius < 10)] == 2).all() and (labels[radius > 11] != 2).all()
    assert not labels[15:18, 29:32].any() and (labels[28:] == 255).all()
    assert np.argwhere(labels == 1).tolist() == [[1, 2], [2, 3], [3, 4]]
    write(tmp_path / "labels.txt", "window\nroof\n")
    with pytest.raises(DataError, match=r"'wall', which labels\.txt lacks"):
        labels_in(tmp_path, [*CLASSES, "roof"])


def test_cvats_colours_and_indices_and_a_shared_colour(tmp_path):
    WRITERS["voc"](tmp_path)
    save_image(TRUTH, tmp_path / "SegmentationClass/a.png")
    assert find_annotations(tmp_path).colours["wall"] == (250, 50, 83)
    assert np.array_equal(labels_in(tmp_path / "SegmentationClass")["train/a"], TRUTH)
    # As Datumaro writes classes that have no colours.
    write(tmp_path / "labelmap.txt", "background:::\nwall:::\nwindow:::\n")
    for name in "bc":
        colours = np.array([[224, 224, 192], [128, 0, 0], [0, 128, 0]], np.uint8)
        save_image(colours[TRUTH], tmp_path / f"SegmentationClass/{name}.png")
    assert np.array_equal(labels_in(tmp_path)["val/c"], np.where(TRUTH, TRUTH, 255))
    write(tmp_path / "labelmap.txt", "wall:1,2,3::\nwindow:1,2,3::\n")
    with pytest.raises(DataError, match="'wall' and 'window' the same value"):
        find_annotations(tmp_path)


def test_copies_of_the_images_get_their_annotations_unless_that_is_ambiguous(tmp_path):
    WRITERS["yolo"](tmp_path / "set")
    shutil.rmtree(tmp_path / "set/valid/images")

    def texts(*images):
        pairs = pair_with_annotations(
            {tmp_path / name: name for name in images}, find_annotations(tmp_path / "set")
        )
        return [[mask.path.name for mask in pair.masks] for pair in pairs]

    assert texts("new/a.png", "new/c.jpg", "new/d.jpg") == [["a.txt"], ["c.txt"], []]
    assert texts("x/a.jpg", "y/a.jpg") == [[], []]
    assert texts("x/a.jpg", "set/train/images/a.jpg") == [[], ["a.txt"]]


def test_names_match_whatever_their_order_and_case_but_never_two_ways(tmp_path):
    WRITERS["coco"](tmp_path)
    assert np.array_equal(labels_in(tmp_path, ["Window", "WALL", "bg"])["val/c"], 2 - TRUTH)
    assert np.array_equal(labels_in(tmp_path, ["wall", "window"])["val/c"], TRUTH - 1)
    with pytest.raises(DataError, match="could be 'Wall' or 'WALL'"):
        labels_in(tmp_path, ["background", "Wall", "WALL", "window"])
    with pytest.raises(DataError, match="has 'background', but"):
        labels_in(tmp_path, ["sky", "wall", "window"])


NAMED = dict(soil=None, weed=None)
VALUED = dict(soil=0, weed=2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("soil\nweed", NAMED),
        ("\ufeff soil \r\n\r\nweed\r\n", NAMED),
        ("# mine\n__ignore__\nsoil\nweed\n", NAMED),
        ("soil, weed\n", NAMED),
        ('"soil",\n"weed",\n', NAMED),
        ("soil,0\nweed,2", VALUED),
        ('name,value\n"soil",0,\n"weed",2,\n,,\n', VALUED),
        ("Pixel Value, Class\n0, soil\n2, weed", VALUED),
        ("Pixel Value, Class\n0, 5\n1, 7", {"5": 0, "7": 1}),
        ("soil=0\nweed=2", VALUED),
        ("soil;0\nweed;2", VALUED),
        ("name,value,remark\nsoil,0,checked\nweed,2,", VALUED),
        ("Our classes, 2nd try\n\nPixel Value\tClass\n0\tsoil\n2\tweed", VALUED),
        ("0E+00,soil\n2E+00,weed", VALUED),
        ("value,name\n0,background\n1,5\n2,7", {"background": 0, "5": 1, "7": 2}),
        ("label\nname\nweed", dict.fromkeys(["label", "name", "weed"])),
        ("#1 grade\n#2 grade\n# a comment\n", dict.fromkeys(["#1 grade", "#2 grade"])),
        ("grade 0\ngrade 1", dict.fromkeys(["grade 0", "grade 1"])),
        ("0.0,soil\n2.0,weed", VALUED),
        ("name,r,g,b\nsoil,0,0,0\nweed,9,8,7", dict(soil=(0, 0, 0), weed=(9, 8, 7))),
        ("soil:0,0,0::\nweed:9,8,7::", dict(soil=(0, 0, 0), weed=(9, 8, 7))),
        (
            "person, individual\ngrade 2\nعلف\u200c\u0647رز",
            dict.fromkeys(["person, individual", "grade 2", "علف\u200c\u0647رز"]),
        ),
    ],
)
def test_class_files_give_the_right_names_and_values(text, expected, tmp_path):
    write(tmp_path / "classes.txt", text)
    assert list(read_class_file(tmp_path / "classes.txt").items()) == list(expected.items())


@pytest.mark.parametrize(
    "text",
    [
        "0 soil\n2 weed",
        "id name\n0 soil\n1 weed",
        "0,soil,brown\n2,weed,green",
        "name,value\nsoil,n/a\nweed,2",
        '"soil\nand rock",0\nweed,2',
        "name,value\n,0\n,2",
        "soil,1\nweed,2\nTotal,3",
        "soil:0,0,0::\nweed:9,8::",
        pytest.param("".join(f"{n}.jpg,{n},a\n" for n in range(40000)), id="40,000 rows"),
        "0: soil\n1: weed",
        "soil,0\nweed",
        "0,5\n1,7",
        "value,name\n0,soil\n#N/A,rock\n2,weed",
        "a\na",
        "",
        "soil=0\nweed",
    ],
)
def test_other_class_files_are_refused_by_name(text, tmp_path):
    write(tmp_path / "mine.txt", text)
    with pytest.raises(DataError, match=r"mine\.txt"):
        read_class_file(tmp_path / "mine.txt")


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "exports").is_dir(), reason=f"no exports in {SHARED}")
@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_real_exports_agree_with_gdals_polygons(kind):
    annotations, agreement = find_annotations(SHARED / "exports" / kind), []
    content = json.loads(annotations.sources[0].read_text()) if kind == "coco" else {}
    for pair in annotations.pairs[::20]:
        size = Image.open(pair.image).size[::-1]
        if kind == "coco":
            (own,) = (entry["id"] for entry in content["images"] if entry["file_name"] == pair.image.name)
            rows = [
                (a["category_id"], a["segmentation"][0]) for a in content["annotations"] if a["image_id"] == own
            ]
        else:
            lines = pair.masks[0].path.read_text().splitlines()
            rows = [(1, np.array(line.split()[1:], float).reshape(-1, 2) * size[::-1]) for line in lines]
        shapes = [
            (dict(type="Polygon", coordinates=[np.reshape(xy, (-1, 2)).tolist()]), label) for label, xy in rows
        ]
        shapes.sort(key=lambda shape: -np.count_nonzero(rasterize([shape], size, dtype="uint8")))
        expected = rasterize(shapes, size, dtype="uint8")
        agreement.append(np.mean(pair.masks[0].draw(size) == expected))
    assert min(agreement) > 0.99
