"""`predict` takes a large image in blocks, and gives what it gives for the whole."""

import json

import numpy as np
import pytest
import rasterio
import tifffile
import torch
from helpers import blocky_pair, save_image, table_of, tiny_config, tiny_model
from PIL import Image
from raster_helpers import TRANSFORM, write_geotiff

from mmseg_vbll.apis import decide, pick, predict
from mmseg_vbll.errors import DataError
from mmseg_vbll.inference import model, tiling
from mmseg_vbll.io import decoded_image, geotiff, scene
from mmseg_vbll.runs import image_result
from mmseg_vbll.runs.image_files import ImageFiles
from mmseg_vbll.runs.image_writer import ImageWriter

SIZE = 72, 104
IMAGE, MASK = blocky_pair(np.random.default_rng(0), range(12), SIZE)
# The first block has no data, and the last ones have no hole.
VALID = np.add.outer(*map(np.arange, SIZE)) >= 96


@pytest.fixture
def in_blocks(monkeypatch):
    """Returns a function after which an image of SIZE is large, and comes in 3×2 blocks."""
    monkeypatch.setattr(image_result, "_VIEW_PIXELS", 900)
    monkeypatch.setattr(scene, "_PASS_BLOCK", (20, 50))

    def start():
        monkeypatch.setattr(model, "_LARGE_PIXELS", 5000)
        monkeypatch.setattr(tiling, "_MOST_WIDTH", 64)
        for module in (tiling, geotiff):
            monkeypatch.setattr(module, "TILE", 32)

    return start


def sliding_model(folder, variant="het-vbll", steps=()):
    """Its config and its checkpoint."""
    cfg = tiny_config(folder, folder, variant)
    cfg.model.test_cfg = dict(mode="slide", crop_size=(48, 64), stride=(36, 48))
    cfg.test_pipeline[1:1] = steps
    cfg.test_dataloader.dataset.pipeline = cfg.test_pipeline
    cfg.dump(folder / "config.py")
    meta = dict(dataset_meta=dict(classes=list("abcdefghijk")))
    torch.save(dict(state_dict=tiny_model(variant).state_dict(), meta=meta), folder / "model.pth")
    return folder / "config.py", folder / "model.pth"


def bands_of(path):
    with rasterio.open(path) as file:
        return file.read(), file.descriptions, file.transform


@pytest.mark.parametrize(
    ("variant", "steps", "options"),
    [
        ("het-vbll", [], {}),
        (None, [], {}),
        ("het-vbll", [], dict(labels="masks", probs=True)),
        ("het-vbll", [dict(type="Resize", scale_factor=0.75)], dict(labels="masks")),
    ],
    ids=["by window", "plain", "with labels", "resized"],
)
def test_blocks_give_the_files_and_the_scores_of_the_whole(
    variant, steps, options, in_blocks, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    files, outputs = sliding_model(tmp_path, variant, steps), ["labels", "maps", "review"]
    image = write_geotiff(tmp_path / "a.tif", IMAGE, valid=VALID)
    save_image(MASK, tmp_path / "masks/a.png")
    whole = predict(*files, image, "whole", outputs=outputs, **options)
    in_blocks()
    blocks, add = [], ImageWriter.add
    monkeypatch.setattr(ImageWriter, "add", lambda writer, block: blocks.append(block) or add(writer, block))
    found = predict(*files, image, "found", outputs=outputs, **options)
    assert not found.failed and len(blocks) == 6
    assert (found.metrics or {}) == pytest.approx(whole.metrics or {}, abs=2e-3)

    ours, theirs = tmp_path / "found", tmp_path / "whole"
    np.testing.assert_equal(*(np.asarray(Image.open(root / "labels/a.png")) for root in (ours, theirs)))
    np.testing.assert_equal(*(bands_of(root / "labels/a.tif") for root in (ours, theirs)))
    maps, expected = (dict(np.load(root / "maps/a.npz")) for root in (ours, theirs))
    assert list(maps) == list(expected) and np.array_equal(np.isnan(maps["total"]), ~VALID)
    for name, values in expected.items():
        np.testing.assert_allclose(maps[name], values, atol=1e-4)
    bands, expected_bands = (bands_of(root / "maps/a.tif") for root in (ours, theirs))
    np.testing.assert_allclose(bands[0], expected_bands[0], atol=1e-4)
    assert bands[1:] == expected_bands[1:]
    record, expected_record = (ImageFiles(root, "a").read_record() for root in (ours, theirs))
    assert "expected_dice" in record.scores and record.scores == pytest.approx(expected_record.scores, abs=1e-4)
    np.testing.assert_allclose(record.class_dice, expected_record.class_dice, atol=1e-4)
    # The shares count every pixel, and not only those that the page shows.
    labels = np.asarray(Image.open(ours / "labels/a.png"))[VALID]
    assert [share for _, share, _ in record.classes] == [np.mean(labels == row[0]) for row in record.classes]
    thumbnails = (np.asarray(Image.open(root / "review/a.jpg"), float) for root in (ours, theirs))
    assert np.abs(np.subtract(*thumbnails)).mean() < 8


def test_a_scene_too_large_to_decode_gets_tiffs_alone_and_its_run_continues(in_blocks, tmp_path, monkeypatch):
    in_blocks()
    monkeypatch.setattr(decoded_image, "MAX_PIXELS", 6000)
    files, images, out = sliding_model(tmp_path), tmp_path / "in", tmp_path / "out"
    write_geotiff(images / "a.tif", IMAGE, tiled=True, blockxsize=32, blockysize=32)
    tifffile.imwrite(images / "b.tif", IMAGE)
    save_image(IMAGE, images / "c.png")
    add = ImageWriter.add

    def interrupted(writer, block):
        add(writer, block)
        if writer.name == "b" and block.top:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ImageWriter, "add", interrupted)
        predict(*files, images, out)
    assert not list(out.glob("*/b.*"))

    result = predict(*files, images, out)
    assert (result.images, result.reused, list(result.failed)) == (2, 1, [str(images / "c.png")])
    assert [path.name for kind in ("labels", "maps") for path in sorted((out / kind).iterdir())] == [
        *["a.tif", "b.tif"] * 2
    ]
    assert bands_of(out / "maps/a.tif")[2] == TRANSFORM
    np.testing.assert_equal(*(tifffile.imread(out / f"maps/{name}.tif") for name in "ab"))
    assert float(table_of(out)["a"]["pixels"]) == MASK.size and (out / "panels/a.png").exists()
    assert json.loads((out / "run.json").read_text())["format_version"] == 2

    # Marks need no pixels. Drafts and masks do.
    assert sorted(pick(out, 2, "audit").names) == ["a", "b"]
    (tmp_path / "marks.csv").write_text("name,mark\na,good\nb,bad\n")
    assert decide(out, tmp_path / "marks.csv").bad == ["b"]
    save_image(MASK, tmp_path / "masks/a.png")
    with pytest.raises(DataError, match=r"a\.tif is too large to export or to compare"):
        decide(out, tmp_path / "masks", 0.5)
    with pytest.raises(DataError, match=r"\.tif is too large to export"):
        pick(out, 2, "audit", tmp_path / "drafts")
    with pytest.raises(DataError, match="Cut it into tiles"):
        pick(out, 1, "training", tmp_path / "drafts")
    # Windows need only their own.
    pick(out, 4, "audit", tmp_path / "windows", window=32)
    assert len(decide(out, tmp_path / "windows", confirm=True).audited) == 4


def test_blocks_give_the_objects_of_the_whole_and_scale_adjusts_their_settings(in_blocks, tmp_path):
    files, image = sliding_model(tmp_path), write_geotiff(tmp_path / "a.tif", IMAGE, valid=VALID)

    def objects(folder, **options):
        predict(*files, image, tmp_path / folder, outputs=[], objects=True, **options)
        features = json.loads((tmp_path / folder / "objects.geojson").read_text())["features"]
        return sorted((each["properties"]["pixels"], each["geometry"]["coordinates"]) for each in features)

    whole = objects("whole")
    # By default an object has 20 of the network's pixels.
    assert 20 <= whole[0][0] < 80 <= objects("halved", scale=0.5)[0][0]
    in_blocks()
    assert objects("blocks") == whole
