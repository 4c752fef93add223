"""What an output folder holds for pixels with no data, and for a georeferenced image."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import rasterio
from helpers import blocky_pair
from PIL import Image
from raster_helpers import CRS, SIZE, TRANSFORM, VALID, write_geotiff
from rasterio.control import GroundControlPoint
from run_helpers import new_run, write_image

from mmseg_vbll.io.geotiff import Grid, read_grid
from mmseg_vbll.runs.continuing import select_pending

CLASSES, PALETTE = ["sand", "water", "road"], [[200, 180, 0], [0, 0, 250], [90, 90, 90]]
GRID = Grid(SIZE, rasterio.CRS.from_string(CRS), TRANSFORM)
MAPS = ["total", "epistemic", "confidence", "novelty"]


def prediction(size=SIZE):
    rng = np.random.default_rng(0)
    labels, truth = (blocky_pair(rng, range(3), size)[1].astype(np.int16) for _ in range(2))
    maps = {name: rng.uniform(0.4, 1, size).astype(np.float32) for name in MAPS}
    return maps | dict(labels=labels, truth=truth, suspect=(labels != truth) * maps["total"])


def folder_in(root, outputs=("labels", "maps"), **options):
    return new_run(root, CLASSES, PALETTE, outputs=outputs, **options)


def test_no_data_scores_as_if_it_were_cut_away(tmp_path):
    arrays, folder, valid = prediction(), folder_in(tmp_path), np.ones(SIZE, bool)
    valid[:, 29:] = False
    holed = write_image(folder, "a", arrays, valid=valid)
    cut = write_image(folder, "b", {name: values[:, :29] for name, values in arrays.items()})
    assert holed.scores == pytest.approx(cut.scores | dict(no_data_share=19 / 48))
    assert holed.peaks == cut.peaks and cut.disputes
    np.testing.assert_allclose(holed.classes, cut.classes)
    np.testing.assert_allclose(holed.disputes, cut.disputes)


@pytest.mark.parametrize(
    ("values", "in_png", "in_geotiff"),
    [
        (None, [0, 1, 2, 255], [0, 1, 2, 255]),
        ([0, 255, 7], [0, 255, 7, 254], [0, 255, 7, 254]),
        (PALETTE, [*PALETTE, [255, 255, 255]], [0, 1, 2, 255]),
    ],
)
def test_labels_mark_no_data_with_a_value_that_no_class_has(values, in_png, in_geotiff, tmp_path):
    arrays, folder = prediction(), folder_in(tmp_path, label_values=values)
    folder.finish([write_image(folder, "a", arrays, valid=VALID, grid=GRID)], {}, {})
    index, run = np.where(VALID, arrays["labels"], 3), json.loads((tmp_path / "run.json").read_text())
    assert np.array_equal(Image.open(tmp_path / "labels/a.png"), np.array(in_png)[index])
    assert (run["format_version"], run["no_data_label"]) == (2, in_png[3])
    with rasterio.open(tmp_path / "labels/a.tif") as file:
        assert np.array_equal(file.read(1), np.array(in_geotiff)[index]) and file.nodata == in_geotiff[3]
        assert [list(file.colormap(1)[value][:3]) for value in in_geotiff[:3]] == PALETTE


@pytest.mark.skipif(shutil.which("gdalinfo") is None, reason="needs GDAL's gdalinfo on the PATH")
def test_gdal_finds_the_outputs_in_place(tmp_path):
    arrays = prediction()
    write_image(folder_in(tmp_path), "a", arrays, valid=VALID, grid=GRID)
    labels, maps = (
        json.loads(subprocess.check_output(["gdalinfo", "-json", tmp_path / kind / "a.tif"]))
        for kind in ("labels", "maps")
    )
    for info in (labels, maps):
        assert info["geoTransform"] == list(TRANSFORM.to_gdal()) and "32640" in info["coordinateSystem"]["wkt"]
        assert info["metadata"]["IMAGE_STRUCTURE"]["COMPRESSION"] == "DEFLATE"
        assert info["bands"][0]["block"] == [256, 256]
    (band,) = labels["bands"]
    assert (band["noDataValue"], band["metadata"][""]["CLASS_1"]) == (255, "water")
    assert band["colorTable"]["entries"][1] == [0, 0, 250, 255]
    assert [(b["description"], str(b["noDataValue"]).lower()) for b in maps["bands"]] == [(m, "nan") for m in MAPS]


def test_control_points_are_kept(tmp_path):
    points = [GroundControlPoint(row, col, 55 + col / 1e3, 25 - row / 1e3) for row in (0, 40) for col in (0, 48)]
    source = write_geotiff(tmp_path / "in.tif", VALID.astype("u1"), crs="EPSG:4326", transform=None, gcps=points)
    write_image(folder_in(tmp_path / "out"), "a", prediction(), grid=read_grid(source))
    with rasterio.open(tmp_path / "out/maps/a.tif") as file:
        assert [(p.col, p.x) for p in file.gcps[0]] == [(p.col, p.x) for p in points] and file.gcps[
            1
        ] == "EPSG:4326"


def test_an_edited_geotiff_is_kept_and_a_missing_one_is_written_again(tmp_path):
    folder, source = folder_in(tmp_path), write_geotiff(tmp_path / "in.tif", VALID.astype("u1"))

    def select():
        return select_pending(folder, {source: "a"})

    stamp = select().pending[source]
    write_image(folder, "a", prediction(), grid=GRID, stamp=stamp)
    assert select().done
    (tmp_path / "maps/a.tif").unlink()
    assert select().pending
    write_image(folder, "a", prediction(), grid=GRID, stamp=stamp)
    (tmp_path / "maps/a.tif").unlink()
    with rasterio.open(tmp_path / "labels/a.tif", "r+") as file:
        file.write(np.zeros(SIZE, np.uint8), 1)
    assert "a.tif has been edited" in select().failed[str(source)]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_image_with_no_data_at_all_has_outputs_and_ranks_last(tmp_path):
    folder = folder_in(tmp_path, ("labels", "maps", "panels", "review"))
    empty = write_image(folder, "a", prediction(), valid=np.zeros(SIZE, bool))
    assert (empty.scores, empty.classes) == (dict(no_data_share=1), [])
    folder.write_panel("a", {})
    folder.finish([empty], {}, {})
    folder.finish([empty, write_image(folder, "b", prediction(), valid=VALID)], {}, {})
    assert [line[0] for line in (tmp_path / "scores.csv").read_text().splitlines()[1:]] == ["b", "a"]
