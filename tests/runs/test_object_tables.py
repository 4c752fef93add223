"""The files of a run with objects."""

import json

import numpy as np
import pytest
import shapely
from object_helpers import CLASSES, DISCS, disc_run, discs, planes_of, rows_of, write_run
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from rasterio import CRS, Affine
from rasterio.control import GroundControlPoint

from mmseg_vbll.io.annotations import find_annotations
from mmseg_vbll.io.geotiff import Grid
from mmseg_vbll.objects.settings import Cleaning, ObjectSpec

EXACT = ObjectSpec(CLASSES, {1: Cleaning(0, 0, 0)})


def frame():
    """40×60, with an object of 20×30 pixels that has two holes of 16."""
    mask = np.zeros((40, 60), bool)
    mask[10:30, 10:40], mask[14:18, 14:18], mask[20:24, 30:34] = True, False, False
    return mask


def features_of(root, grid):
    run = write_run(root, dict(a=planes_of(np.where(frame(), 0.9, 0.1))), EXACT, grid)
    return run, json.loads((run / "objects.geojson").read_text())["features"]


def test_coco_has_every_image_and_each_objects_exact_pixels(tmp_path):
    masks = {
        "=1+1": frame(),
        "day 1/empty": np.zeros((8, 9), bool),
        "two": discs((30, 50), [(5, 5), (30, 20)]) > 0,
    }
    run = write_run(tmp_path, {name: planes_of(np.where(mask, 0.9, 0.1)) for name, mask in masks.items()}, EXACT)
    coco, rows = COCO(run / "objects.json"), rows_of(run / "objects.csv")
    assert [image["file_name"] for image in coco.imgs.values()] == [f"{name}.png" for name in masks]
    for image, mask in zip(coco.imgs, masks.values(), strict=True):
        assert np.array_equal(sum(map(coco.annToMask, coco.imgToAnns[image]), 0 * mask), mask)
    for row, entry in zip(rows, coco.anns.values(), strict=True):
        encoded = coco.annToRLE(entry)
        assert int(row["pixels"]) == entry["area"] == coco_mask.area(encoded)
        assert [int(row[key]) for key in ("left", "top", "width", "height")] == coco_mask.toBbox(encoded).tolist()
        assert float(row["confidence"]) == entry["score"]
    scoring = COCOeval(coco, coco.loadRes(list(map(dict, coco.anns.values()))), "segm")
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert scoring.stats[0] == pytest.approx(1)
    assert [tuple(row.values())[:3] for row in rows_of(run / "counts.csv")] == [
        ("'=1+1", "disc", "1"),
        ("day 1/empty", "disc", "0"),
        ("two", "disc", "2"),
    ]
    assert not (run / "objects.geojson").exists()


def test_predicted_objects_never_pass_for_labels(tmp_path):
    disc_run(tmp_path, 2)
    assert find_annotations(tmp_path) is None


def test_blocks_change_no_object(tmp_path):
    planes = dict(a=planes_of(np.where(discs((64, 96), [(32, 16), (43, 16), (64, 32), (10, 50)]), 0.9, 0.1)))
    whole, blocks = (write_run(tmp_path / str(block), planes, DISCS, block=block) for block in (None, (16, 32)))
    assert len(rows_of(whole / "objects.csv")) == 4
    assert (whole / "objects.json").read_text() == (blocks / "objects.json").read_text()
    assert [path.name for path in (blocks / "records").iterdir()] == ["a.npz"]


def test_geojson_lies_in_place_with_square_metres(tmp_path):
    # The object's top left corner is where UTM's zone 31 has 3° east on the equator.
    run, (feature,) = features_of(tmp_path, Grid((40, 60), CRS.from_epsg(32631), Affine(2, 0, 499_980, 0, -2, 20)))
    outline = shapely.geometry.shape(feature["geometry"])
    np.testing.assert_allclose(outline.bounds, (3, -40 / 110_530, 3 + 60 / 111_275, 0), atol=2e-7)
    assert outline.exterior.is_ccw and [ring.is_ccw for ring in outline.interiors] == [False, False]
    assert feature["properties"]["area_m2"] == 4 * 568
    assert rows_of(run / "objects.csv")[0]["area_m2"] == rows_of(run / "counts.csv")[0]["area_m2"] == "2272"


def test_geojson_is_cut_at_the_antimeridian_and_follows_control_points(tmp_path):
    _, (feature,) = features_of(
        tmp_path / "a", Grid((40, 60), CRS.from_epsg(32660), Affine(100, 0, 831_500, 0, -100, 5000))
    )
    parts = shapely.geometry.shape(feature["geometry"]).geoms
    assert sorted(round(part.centroid.x) for part in parts) == [-180, 180]
    points = [
        GroundControlPoint(row, column, 5 + column / 100, 50 - row / 100) for row in (0, 40) for column in (0, 60)
    ]
    _, (feature,) = features_of(tmp_path / "b", Grid((40, 60), CRS.from_epsg(4326), None, points))
    np.testing.assert_allclose(shapely.geometry.shape(feature["geometry"]).bounds, (5.1, 49.7, 5.4, 49.9))


def test_a_world_file_alone_gives_no_geojson(tmp_path):
    run = write_run(
        tmp_path, dict(a=planes_of(np.where(frame(), 0.9, 0.1))), grid=Grid((40, 60), None, Affine.scale(2))
    )
    assert not (run / "objects.geojson").exists()
    assert "area_m2" not in rows_of(run / "objects.csv")[0]


def test_a_rerun_without_objects_removes_them_and_keeps_an_edited_table(tmp_path):
    run, _ = disc_run(tmp_path, 2)
    (run / "counts.csv").write_text("my notes")
    disc_run(tmp_path, 2, spec=None)
    assert not [*run.glob("objects.*"), *run.glob("counts.*")]
    assert (run / "your_edits/counts.csv").read_text() == "my notes"
