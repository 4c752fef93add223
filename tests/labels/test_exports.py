"""Exports, soft edges and class files, through `init`, `check`, training and `--labels`."""

import json
import shutil

import cv2
import numpy as np
import pytest
from export_helpers import CLASSES, COLOURS, SIZE, TRUTH, WRITERS, labels_by_stem, photo, write
from folder_helpers import init, quick_config, train, write_pairs
from helpers import save_image, table_of, tiny_model
from mmengine import Config
from mmengine.runner import Runner
from PIL import Image

from mmseg_vbll import apis
from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.cli import main
from mmseg_vbll.errors import DataError, refuse
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.labels import annotations_at, read_mask


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


@pytest.fixture(scope="module")
def network():
    return tiny_model(None, dict(num_classes=3))


def given(network, classes, labels, image, settings=None, **options):
    """What `--labels` reads, for a model with these classes and `settings` in its config."""
    cfg = Config(dict(model={}, test_pipeline=[dict(type="LoadImageFromFile"), dict(type="PackSegInputs")]))
    cfg.update(settings or {})
    model = LoadedModel(network, cfg, dict(dataset_meta=dict(classes=classes)))
    return GivenLabels(labels, {image: image.stem}, model, **options).read(image)[1]


def all_equal(found, expected):
    return len(found) > 0 and all(np.array_equal(labels, expected) for labels in found.values())


@pytest.mark.parametrize("kind", WRITERS)
def test_an_export_needs_no_flags_and_is_left_as_it_is(kind, root, network):
    WRITERS[kind](root)
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    result = init(root)
    cfg = Config.fromfile(result.config)
    assert cfg.classes == CLASSES and (cfg.palette == COLOURS) == (kind == "voc")
    assert [(split.images, split.warnings) for split in result.splits] == [(2, []), (1, [])]
    assert all_equal(labels_by_stem(result.config), TRUTH)
    (image,) = root.rglob("c.jpg")
    assert np.array_equal(given(network, ["Window", "wall", "background"], root, image), 2 - TRUTH)
    assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_the_contact_sheet_shows_the_masks_and_is_never_taken_for_data(root):
    WRITERS["voc"](root)
    for name in "ab":
        save_image(np.zeros((*SIZE, 3), np.uint8), root / f"JPEGImages/{name}.jpg")
    sheet = init(root).contact_sheet
    # The first overlay starts at x = 328 and y = 30, and is enlarged by 320 / 48.
    wall, window = (
        np.asarray(Image.open(sheet))[30 + y * 20 // 3, 328 + x * 20 // 3] for y, x in ((22, 30), (12, 12))
    )
    assert sheet.parent == root.parent and np.allclose([wall, window], 0.6 * np.array(COLOURS[1:]), atol=4)
    WRITERS["roboflow"](root / "other")
    shutil.copy(sheet, root / "other/train")
    assert init(root / "other").splits[0].images == 2


def test_a_new_export_may_renumber_its_classes_but_not_add_one(root):
    WRITERS["roboflow"](root)
    config = init(root, classes=["ground", "wall", "glass"]).config
    for folder in root.iterdir():
        write(folder / "_classes.csv", "Pixel Value, Class\n0, background\n1, window\n2, wall")
    assert all_equal(labels_by_stem(config), np.array([0, 2, 1])[TRUTH])
    for folder in root.iterdir():
        write(folder / "_classes.csv", "Pixel Value, Class\n0, background\n1, window\n2, wall\n3, roof")
    assert "has 'roof', but" in apis.check(config).problems[0]


def test_classes_and_void_go_by_an_exports_names(root):
    WRITERS["yolo"](root)
    write(root.parent / "mine.txt", "window\nwall\n")
    for file in (root.parent / "mine.txt", root / "data.yaml"):
        assert Config.fromfile(init(root, classes=[str(file)]).config).classes == CLASSES
    assert all_equal(labels_by_stem(init(root, void=["wall"]).config), np.array([0, 255, 1])[TRUTH])
    with pytest.raises(DataError, match="has background, wall, window"):
        init(root, classes=["wall", "window", "roof"])


def test_vocs_lists_give_the_splits_where_nothing_names_the_classes(root):
    WRITERS["voc"](root)
    (root / "labelmap.txt").unlink()
    photo(root / "JPEGImages/only_for_detection.jpg")
    for name in "abc":
        save_image(np.array([0, 15, 255], np.uint8)[TRUTH], root / f"SegmentationClass/{name}.png")
    config = init(root).config
    assert list(labels_by_stem(config, "val")) == ["c"]
    assert all_equal(labels_by_stem(config), np.array([0, 1, 255])[TRUTH])


def test_masks_come_before_the_shapes_beside_them(root):
    labels = write_pairs(root)
    WRITERS["coco"](root.parent / "other")
    content = json.loads((root.parent / "other/train/_annotations.coco.json").read_text())
    content["images"][0]["file_name"] = "images/n0.png"
    write(root / "annotations.json", content)
    assert np.array_equal(labels_by_stem(init(root).config)["n0"], labels["n0"])
    assert annotations_at(root) is None


def test_skip_bad_leaves_out_and_lists_each_kind_of_bad_pair(root):
    WRITERS["roboflow"](root)
    for name, mask in dict(small=TRUTH[:9], stray=TRUTH + 5, alone=None).items():
        photo(root / f"train/{name}.jpg")
        mask is None or save_image(mask, root / f"train/{name}_mask.png")
    with pytest.raises(DataError, match=r"(?s)3 problems.*--skip-bad"):
        init(root)
    result = init(root, skip_bad=True)
    assert [warning.split("/train/")[1][:5] for warning in result.splits[0].warnings] == [
        "alone",
        "small",
        "stray",
    ]
    assert sorted(labels_by_stem(result.config)) == ["a", "b", "c"] and apis.check(result.config).problems == []


def test_one_cause_is_told_once_however_many_files_share_it():
    with pytest.raises(DataError, match=r"61 problems:(\n.*){3}\n.*57 more of this kind.\n- x") as error:
        refuse([*(f"{index}.jpg is lossy. Export it again." for index in range(60)), "x is lost. Find it."])
    assert str(error.value).count("Export it again") == 3


@pytest.mark.parametrize(
    ("text", "values", "outcome"),
    [
        ("Pixel Value, Class\n0, background\n1, wall\n2, window", (0, 1, 2), CLASSES),
        ("names\nbackground\nwall\nwindow", (0, 1, 2), "may be a heading"),
        ("My things\nbackground\nwall\nwindow", (0, 1, 2), "may be a heading"),
        ("wall\nwindow\nroof", (0, 1, 3), "could be 0 or 1"),
        ("wall\nwindow", (0, 1, 2), "names 2 classes"),
    ],
)
def test_a_class_file_never_shifts_the_names(text, values, outcome, root):
    write_pairs(root, values=values)
    write(root / "classes.txt", text)
    if isinstance(outcome, str):
        with pytest.raises(DataError, match=outcome):
            init(root, classes=[str(root / "classes.txt")])
    else:
        assert Config.fromfile(init(root, classes=[str(root / "classes.txt")]).config).classes == outcome


def test_thirty_names_joined_by_commas(root):
    write_pairs(root)
    names = [f"a_rather_long_name_{index}" for index in range(30)]
    assert Config.fromfile(init(root, classes=[",".join(names)]).config).classes == names


def write_discs(root, values, change=lambda mask: mask, suffix="png"):
    labels = np.zeros((64, 64), np.uint8)
    for label in range(1, len(values)):
        cv2.circle(labels, (22 * label, 18 * label), 15, label, -1)
    for name in "abc":
        save_image(np.zeros((64, 64), np.uint8), root / f"images/{name}.png")
        save_image(change(np.array(values, np.uint8)[labels]), root / f"masks/{name}.{suffix}")
    return labels


def through_jpeg(mask):
    return cv2.imdecode(cv2.imencode(".jpg", mask)[1], cv2.IMREAD_UNCHANGED)


@pytest.mark.parametrize(
    ("values", "change", "suffix"),
    [
        ((0, 255), lambda mask: mask, "jpg"),
        pytest.param(((0, 0, 0), (250, 20, 20)), lambda mask: mask, "jpg", marks=pytest.mark.slow),
        pytest.param((0, 255), through_jpeg, "png", marks=pytest.mark.slow),
        ((0, 255), lambda mask: cv2.blur(mask, (3, 3)), "png"),
        pytest.param((0, 255), lambda mask: cv2.GaussianBlur(mask, (7, 7), 0), "png", marks=pytest.mark.slow),
    ],
)
def test_two_classes_with_soft_edges_are_thresholded(values, change, suffix, root):
    labels = write_discs(root, values, change, suffix)
    result = init(root)
    cfg = Config.fromfile(result.config)
    assert "thresholded" in result.decisions["edges"] and cfg.dataset.soft_edges and len(cfg.classes) == 2
    assert np.mean(labels_by_stem(result.config)["a"] == labels) > 0.99


def test_a_solid_area_of_another_value_is_no_soft_edge(root):
    labels = write_discs(root, (0, 255), suffix="jpg")
    config = init(root).config
    save_image(np.where(labels, 255, 110).astype(np.uint8), root / "masks/a.jpg")
    assert "holds value 110" in apis.check(config).problems[0]


def test_the_smoothed_edges_of_more_classes_are_void(root):
    labels = write_discs(root, COLOURS, lambda mask: cv2.blur(mask, (3, 3)))
    config = init(root).config
    found, order = labels_by_stem(config)["a"], [Config.fromfile(config).palette.index(c) for c in COLOURS]
    inner = cv2.erode(labels, None) == cv2.dilate(labels, None)
    assert np.array_equal(found, np.where(inner, np.array(order)[labels], 255))


def test_thin_classes_are_no_edges_and_jpeg_of_more_classes_is_refused(root):
    def with_lines(mask):
        mask[2], mask[50], mask[55] = 60, 120, 180
        return mask

    write_discs(root, (0, 240), with_lines)
    assert len(Config.fromfile(init(root).config).classes) == 5
    for values in ((0, 128, 255), (0, 1)):
        shutil.rmtree(root)
        write_discs(root, values, suffix="jpg")
        with pytest.raises(DataError, match="lossy compression"):
            init(root)
    save_image(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8), root / "photo.jpg")
    with pytest.raises(DataError, match=r"photo\.jpg has lossy compression"):
        read_mask(root / "photo.jpg")


@pytest.mark.parametrize(
    ("values", "options"),
    [((0, 255), {}), (COLOURS[:2], {}), ((1, 2), dict(void=["none"])), ((0, 7), dict(classes=["a=0", "b=rest"]))],
)
@pytest.mark.parametrize("mode", ["P", pytest.param("RGB", marks=pytest.mark.slow)])
def test_our_own_labels_are_read_back_as_masks(values, options, mode, root):
    write_discs(root, values)
    config = init(root, **options).config
    cfg, corrected = Config.fromfile(config), np.tri(64, dtype=np.uint8)
    picture = Image.fromarray(corrected)
    picture.putpalette(np.ravel(cfg.palette).tolist())
    picture.convert(mode).save(root / "masks/a.png", bits=8)
    assert np.array_equal(labels_by_stem(config)["a"], corrected)


def test_an_image_in_two_splits_is_left_out_of_train_even_if_resized(root):
    for index, split in enumerate(["train"] * 3 + ["val"] * 3):
        blocks = np.random.default_rng(index).integers(0, 256, (4, 6, 3), np.uint8)
        save_image(cv2.resize(blocks, (96, 64)), root / f"images/{split}/{index}.png")
        save_image(TRUTH.repeat(2, 0).repeat(2, 1), root / f"masks/{split}/{index}.png")
    shutil.copy(root / "images/train/0.png", root / "images/val/3.png")
    Image.open(root / "images/train/1.png").resize(SIZE[::-1]).save(root / "images/val/4.png", "JPEG", quality=90)
    save_image(TRUTH, root / "masks/val/4.png")
    config = init(root).config
    assert (list(labels_by_stem(config, "train")), list(labels_by_stem(config, "val"))) == (["2"], ["3", "4", "5"])
    quick_config(config, **{"train_dataloader.dataset.exclude": []}).dump(root.parent / "by_hand.py")
    (warning,) = apis.check(root.parent / "by_hand.py").splits[1].warnings
    assert warning.startswith("2 of the val images") and "val/4.png (like" in warning and "5.png" not in warning


def test_an_exports_classes_that_the_model_lacks_need_a_flag(root, network):
    WRITERS["labelme"](root)
    image, classes = root / "valid/c.jpg", ["background", "roof", "wall"]
    with pytest.raises(DataError, match=r"has 'window', but .*--unknown"):
        given(network, classes, root, image)
    assert np.array_equal(given(network, classes, root, image, unknown=["window"]), np.array([0, 2, 3])[TRUTH])
    assert np.array_equal(given(network, classes, root, image, void=["Window"]), np.array([0, 2, 255])[TRUTH])


def test_a_model_trained_on_an_exports_masks_by_value_still_reads_them(root, network):
    WRITERS["roboflow"](root)
    image = root / "valid/c.jpg"
    assert np.array_equal(given(network, ["class_0", "class_1", "class_2"], root / "valid", image), TRUTH)
    with pytest.raises(DataError, match="but the model's classes are"):
        given(network, ["window", "class_1", "class_2"], root / "valid", image)


@pytest.mark.parametrize(
    ("values", "unknown", "classes_too"),
    [((0, 0, 2), 2, False), ((0, 255, 1), 1, False), pytest.param((0, 1, 2), 2, True, marks=pytest.mark.slow)],
)
def test_a_flag_names_the_values_of_unknown_objects(values, unknown, classes_too, trained, root, capsys):
    photo(root / "images/a.png")
    save_image(np.array(values, np.uint8)[TRUTH], root / "masks/a.png")
    files = [
        trained.config,
        trained.checkpoint,
        root / "images",
        "--labels",
        root / "masks",
        "--out",
        root / "out",
    ]
    assert main(["predict", *map(str, files), "--unknown", str(unknown), "--write", "maps,review"]) == 0
    metrics, novelty = (
        json.loads((root / "out/metrics.json").read_text()),
        np.load(root / "out/maps/a.npz")["novelty"],
    )
    known = novelty[(TRUTH < 2) & (np.array(values)[TRUTH] != 255)]
    assert metrics["novelty.unknown_AUROC"] == pytest.approx(
        np.mean(novelty[TRUTH == 2][:, None] > known), abs=0.03
    )
    assert ("mIoU" in metrics) == ("error_rate" in table_of(root / "out")["a"]) == classes_too


def test_the_config_says_whether_255_is_a_class_and_whether_masks_mark_anomalies(root, network):
    photo(image := root / "images/a.png")
    save_image(np.array([0, 255, 1], np.uint8)[TRUTH], root / "masks/a.png")
    dataset = dict(type="FolderSegDataset", metainfo=dict(classes=CLASSES), mask_values=[0, 128, 255])
    found = given(
        network, CLASSES, root / "masks", image, dict(test_dataloader=dict(dataset=dataset)), unknown=[1]
    )
    assert np.array_equal(found, np.array([0, 2, 3])[TRUTH])
    settings = dict(
        test_dataloader=dict(dataset=dict(type="SegmentMeIfYouCanDataset")),
        test_evaluator=dict(type="UncertaintyMetric", anomaly_masks=True),
    )
    assert np.array_equal(given(network, CLASSES, root / "masks", image, settings), np.array([0, 255, 1])[TRUTH])


@pytest.mark.slow
def test_an_export_goes_through_train_test_fit_and_predict(root):
    WRITERS["roboflow"](root / "png"), WRITERS["coco"](root / "coco")
    config, checkpoint = root / "quick.py", root / "work/iter_2.pth"
    train(init(root / "coco").config)
    quick_config(root / "mine.py", load_from=str(checkpoint)).dump(config)
    tested = Runner.from_cfg(Config.fromfile(config)).test()
    apis.fit(config, checkpoint, root / "fitted")

    def predict(kind):
        return apis.predict(
            config, checkpoint, root / kind / "valid", root / f"{kind}_out", labels=root / kind, outputs=[]
        )

    for kind in ("png", "coco"):
        result = predict(kind)
        assert (result.images, result.failed) == (1, {}) and result.metrics["NLL"] == pytest.approx(tested["NLL"])
    assert predict("coco").reused == 1
    file = root / "coco/valid/_annotations.coco.json"
    write(file, file.read_text().replace("[8, 8,", "[9, 8,"))
    assert predict("coco").reused == 0
