"""Each tool's own library reads the drafts, and what it saves comes back through `--labels` and `init`."""

import importlib.util
import shutil
from dataclasses import replace

import numpy as np
import pytest
from draft_helpers import CLASSES, PALETTE, SIZE, assert_same, make_drafts, read_back
from folder_helpers import init
from mmengine import Config
from object_helpers import discs
from pycocotools.coco import COCO

from mmseg_vbll.io.annotations import write_drafts

LABELS = {"wall, brick": 0, "background": 1, "_background_": 1, "fenêtre 2": 2, "__ignore__": 255}


def needs(package):
    # Not importorskip, which would also hide a missing dependency of the package.
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}: see .ci/tools")


@pytest.fixture
def drafts(tmp_path):
    return make_drafts(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def by_content(drafts):
    return {draft.source.read_bytes(): draft for draft in drafts}


def test_pycocotools_reads_coco(drafts, out):
    write_drafts("coco", out, drafts, CLASSES, PALETTE)
    coco, left = COCO(out / "annotations/instances_default.json"), by_content(drafts)
    for number, image in coco.imgs.items():
        labels = np.ones((image["height"], image["width"]), np.uint8)
        for annotation in coco.imgToAnns[number]:
            rows, columns = coco.annToMask(annotation).nonzero()
            labels[rows, columns] = LABELS[coco.cats[annotation["category_id"]]["name"]]
            assert annotation["area"] == len(rows)
            assert annotation["bbox"] == [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
        assert np.array_equal(labels, left.pop((out / "images/default" / image["file_name"]).read_bytes()).labels)
    assert not left


@pytest.mark.slow
@needs("labelme")
def test_labelme_reads_its_drafts_and_saves_a_correction(drafts, out):
    from labelme import LabelFile
    from labelme.utils import shapes_to_label

    write_drafts("labelme", out, drafts, CLASSES, PALETTE)
    left, corrected = by_content(drafts), []
    for path in {*out.rglob("*.json")} - {out / "drafts.json"}:
        file = LabelFile(str(path))
        draft = left.pop(file.image_data)
        # labelme starts from 0, so the values are shifted to make that the background.
        values = {name: label - 1 for name, label in LABELS.items()}
        assert np.array_equal(shapes_to_label(SIZE, file.shapes, values)[0] + 1, draft.labels)
        shapes = [{key: shape[key] for key in ("label", "points", "shape_type")} for shape in file.shapes]
        shapes.append(dict(label=CLASSES[2], points=[[32, 24], [35, 26]], shape_type="rectangle"))
        file.save(str(path), shapes, file.image_path, *SIZE, image_data=file.image_data)
        corrected.append(replace(draft, labels=draft.labels.copy()))
        corrected[-1].labels[24:27, 32:36] = 2
    assert not left
    assert_same(read_back(out, [draft.source for draft in drafts]), corrected)


@pytest.mark.slow
@needs("datumaro")
@pytest.mark.parametrize("format", ["cvat", "coco"])
@pytest.mark.parametrize("classes", [CLASSES, ["wall", "road", "sky"]], ids=["background", "no background"])
def test_cvats_library_imports_the_drafts_and_exports_them_again(format, classes, drafts, out, tmp_path):
    from datumaro import AnnotationType, Dataset

    write_drafts(format, out, drafts, classes, PALETTE)
    kind, left = dict(cvat="voc_segmentation", coco="coco_instances")[format], by_content(drafts)
    dataset = Dataset.import_from(str(out), kind)
    names = [label.name for label in dataset.categories()[AnnotationType.label]]
    known = LABELS if classes == CLASSES else dict(wall=0, road=1, sky=2, __ignore__=255)
    for item in dataset:
        labels = np.full(SIZE, known.get("background", 254), np.uint8)
        for mask in (own for own in item.annotations if own.type == AnnotationType.mask):
            assert names[mask.label] != "background"
            labels[mask.image > 0] = known[names[mask.label]]
        with open(item.media.path, "rb") as file:
            assert np.array_equal(labels, left.pop(file.read()).labels)
    assert not left

    # Every shape of one image is deleted. CVAT exports no images by default, and masks in colours of its own.
    dataset.put(dataset.get("day1/a", "default").wrap(annotations=[]))
    empty = np.full(SIZE, known.get("background", 255), np.uint8)
    corrected = [replace(draft, labels=empty) if draft.name == "day1/a" else draft for draft in drafts]
    again = tmp_path / "again"
    if format == "cvat":
        colours = {name: [(40 * place, 20 * place, 0), [], []] for place, name in enumerate(names[1:], 1)}
        dataset.export(str(again), kind, apply_colormap=True, label_map=colours)
    else:
        dataset.export(str(again), kind)
    named = [drafts[0], *drafts[2:5]]
    found = read_back(again, [draft.source for draft in drafts[:5]], classes)
    assert_same({draft.source: found[draft.source] for draft in named}, named)
    shutil.copy(out / "drafts.json", again)
    assert_same(read_back(again, [draft.source for draft in drafts], classes), corrected)
    result = init(again)
    assert Config.fromfile(result.config).classes == classes
    assert sum(split.images for split in result.splits) == len(drafts)


@pytest.mark.slow
@needs("datumaro")
@pytest.mark.parametrize(("format", "kind"), [("cvat", "voc_segmentation"), ("coco", "coco_instances")])
def test_cvats_library_sees_each_object(format, kind, drafts, out):
    from datumaro import AnnotationType, Dataset

    numbers = discs(SIZE, [(8, 8), (19, 8), (28, 20)], 5)
    draft = replace(drafts[0], labels=np.where(numbers, 2, 1).astype(np.uint8), objects=numbers)
    write_drafts(format, out, [draft], CLASSES, PALETTE)
    (item,) = Dataset.import_from(str(out), kind)
    shapes = [shape for shape in item.annotations if shape.type in (AnnotationType.mask, AnnotationType.polygon)]
    np.testing.assert_allclose([shape.get_area() for shape in shapes], [81] * 3, atol=5)
