"""Images at another scale than in training: resized on request, resampled by their pixel size, or asked about."""

import json

import cv2
import numpy as np
import pytest
import rasterio
import torch
from depth_helpers import tiny_depth_config
from helpers import blocky_pair, perturb, save_image, tiny_config, tiny_model
from mmseg.registry import MODELS
from PIL import Image
from raster_helpers import write_geotiff
from torch.nn.functional import interpolate

from mmseg_vbll.apis import Inferencer, predict
from mmseg_vbll.cli import main
from mmseg_vbll.datasets.provenance import data_record
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.inference import resizing, tiling

SLIDE = dict(mode="slide", crop_size=(48, 64), stride=(36, 48))
IMAGE = blocky_pair(np.random.default_rng(0), range(11))[0]
RECORD = dict(version=1, sides=[[48, 64]] * 3)


def saved(folder, record=RECORD, variant="het-vbll", steps=(), test_cfg=None):
    """A config and a checkpoint with that record of its training images."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    cfg = tiny_config(folder, folder, variant)
    cfg.model.test_cfg = test_cfg or dict(mode="whole")
    cfg.test_pipeline[1:1] = steps
    cfg.test_dataloader.dataset.pipeline = cfg.test_pipeline
    cfg.dump(folder / "config.py")
    meta = dict(dataset_meta=dict(classes=list("abcdefghijk")), vbll_data=dict(scale=record))
    torch.save(dict(state_dict=tiny_model(variant).state_dict(), meta=meta), folder / "model.pth")
    return folder / "config.py", folder / "model.pth"


def enlarged(image, down, across=None):
    return image.repeat(down, 0).repeat(across or down, 1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(files):
    return Inferencer(*files)


@pytest.mark.parametrize(
    ("variant", "steps", "size"),
    [
        ("het-vbll", [], (48, 64)),
        (None, [], (48, 64)),
        ("het-vbll", [dict(type="Resize", scale=(256, 192)), dict(type="Pad", size_divisor=32)], (48, 64)),
        ("het-vbll", [dict(type="ResizeToMultiple", size_divisor=32)], (64, 64)),
    ],
)
def test_the_network_gets_the_antialiased_image_and_the_maps_have_the_inputs_size(variant, steps, size, tmp_path):
    image, seen = np.random.default_rng(0).integers(0, 256, (192, 256, 3), np.uint8), []
    files = saved(tmp_path, variant=variant, steps=steps)

    def note(module, inputs):
        seen.extend(inputs[0]["inputs"] if type(module).__name__ == "SegDataPreProcessor" else ())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        maps = Inferencer(*files, scale=0.25)(image)
    assert {values.shape for values in maps.values()} == {(192, 256)}
    colours = torch.from_numpy(image).permute(2, 0, 1).flip(0)[None].float()
    expected = interpolate(interpolate(colours, (48, 64), mode="bicubic", antialias=True), size, mode="bilinear")
    torch.testing.assert_close(seen[0][:, : size[0]], expected[0], atol=0.01, rtol=0)


def test_a_trained_model_asks_about_a_larger_image_before_it_writes(trained, tmp_path, capsys):
    save_image(enlarged(IMAGE, 4), tmp_path / "large.png")
    command = [
        "predict",
        *map(str, (trained.config, trained.checkpoint, tmp_path / "large.png")),
        "--write",
        "maps",
    ]
    command += ["--out", str(tmp_path / "out")]
    assert main(command) == 2 and not (tmp_path / "out").exists()
    message = capsys.readouterr().err
    assert all(part in message for part in ("large.png has 256×192", "64×48", "--scale 0.25", "--scale 1."))
    assert main([*command, "--scale", "0.25"]) == 0
    expected = Inferencer(trained.config, trained.checkpoint, scale=0.25)(tmp_path / "large.png")
    np.testing.assert_array_equal(np.load(tmp_path / "out/maps/large.npz")["total"], expected["total"])
    assert main([*command, "--scale", "1"]) == 2 and "other settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sizes", "answer"),
    [
        ([(96, 128)], "--scale 0.5"),
        ([(256, 192)], "--scale 0.25"),
        ([(24, 32)], "--scale 2"),
        ([(48, 64)] * 9 + [(120, 160)], "1 of the 10 images"),
        ([(48, 64), (50, 60), (44, 70), (52, 66), (192, 256)], "1 of the 5 images"),
        # Upright, a little larger, a panorama and a strip.
        ([(64, 48), (84, 112), (48, 300), (12, 64)], None),
        # One clinic's images have one size, and another's have many.
        ([(80, 100), (82, 104), (78, 98), (86, 102), (170, 220)], None),
    ],
)
def test_which_sizes_are_asked_about(sizes, answer, model):
    images = [np.full((*size, 3), 90, np.uint8) for size in sizes]
    if answer:
        with pytest.raises(DataError, match=answer):
            model(images)
    else:
        assert [maps["labels"].shape for maps in model(images)] == sizes


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (dict(record=None), {}),
        (dict(steps=[dict(type="Resize", scale=(64, 48), keep_ratio=True)]), {}),
        ({}, dict(native_size=True)),
    ],
)
def test_nothing_is_asked_without_a_record_or_where_the_size_is_settled(settings, options, tmp_path):
    assert Inferencer(*saved(tmp_path, **settings), **options)(enlarged(IMAGE, 2))["total"].shape == (96, 128)


@pytest.mark.parametrize("scale", [0, -1, float("nan"), 100])
def test_what_is_no_scale_is_refused(scale, files):
    with pytest.raises(ConfigError, match="no factor"):
        Inferencer(*files, scale=scale)


def test_a_scene_is_resampled_to_the_training_pixels_whatever_its_units(tmp_path):
    tile = write_geotiff(tmp_path / "tile.tif", IMAGE)
    files = saved(tmp_path, data_record(None, images=[tile])["scale"])
    model, feet = Inferencer(*files), 0.25 / 0.3048006
    finer = enlarged(IMAGE, 2)
    halved, same = (Inferencer(*files, scale=scale) for scale in (0.5, 1))
    for profile in (
        dict(transform=rasterio.Affine(0.25, 0, 330_000, 0, -0.25, 2_780_000)),
        dict(crs="EPSG:2263", transform=rasterio.Affine(feet, 0, 1e6, 0, -feet, 2e5)),
        dict(crs="EPSG:4326", transform=rasterio.Affine(0.25 / 55_800, 0, 10, 0, -0.25 / 111_412, 60)),
    ):
        scene = write_geotiff(tmp_path / "scene.tif", finer, **profile)
        np.testing.assert_equal(model(scene), halved(finer))
    np.testing.assert_equal(same(scene), same(finer))
    wider = write_geotiff(tmp_path / "wider.tif", finer)
    np.testing.assert_equal(model(wider), same(finer))
    # At 60° north, a pixel that is square in degrees is half as wide as it is high.
    degrees = dict(crs="EPSG:4326", transform=rasterio.Affine(0.5 / 111_412, 0, 10, 0, -0.5 / 111_412, 60))
    stretched = model(write_geotiff(tmp_path / "stretched.tif", enlarged(IMAGE, 1, 2), **degrees))["labels"]
    agreeing = [
        np.mean(maps[:, ::2] == model(tile)["labels"])
        for maps in (stretched, same(enlarged(IMAGE, 1, 2))["labels"])
    ]
    assert agreeing[0] > 0.85 > agreeing[1]
    with pytest.raises(DataError, match=r"pixels of 5 m.* of 0\.5 m.*--scale 10"):
        model(
            write_geotiff(
                tmp_path / "coarse.tif", IMAGE, transform=rasterio.Affine(5, 0, 330_000, 0, -5, 2_780_000)
            )
        )

    files = saved(tmp_path, data_record(None, images=[tile])["scale"], steps=[dict(type="Resize", scale=(64, 48))])
    with pytest.raises(DataError, match="--native-size"):
        Inferencer(*files)(wider)


@pytest.mark.parametrize(("variant", "scale"), [("het-vbll", 0.7), (None, 0.7), ("het-vbll", 1.6)])
def test_a_large_scene_is_scaled_in_blocks_as_it_is_whole(variant, scale, tmp_path, monkeypatch):
    files, image = saved(tmp_path, variant=variant, test_cfg=SLIDE), np.tile(IMAGE, (2, 3, 1))[:70, :170]
    valid = np.add.outer(np.arange(70), np.arange(170)) > 30
    scene = write_geotiff(tmp_path / "a.tif", image, valid=valid)
    whole = Inferencer(*files, scale=scale)(scene)
    monkeypatch.setattr("mmseg_vbll.inference.model._LARGE_PIXELS", 5000)
    monkeypatch.setattr(resizing, "_STRIP_PIXELS", 2000)
    monkeypatch.setattr(tiling, "_MOST_WIDTH", 64)
    monkeypatch.setattr(tiling, "TILE", 32)
    monkeypatch.setattr("mmseg_vbll.io.geotiff.TILE", 32)
    assert not predict(*files, scene, tmp_path / "out", scale=scale, outputs=["maps"]).failed
    with np.load(tmp_path / "out/maps/a.npz") as found:
        assert np.array_equal(np.isnan(found["total"]), ~valid)
        for name in found:
            np.testing.assert_allclose(found[name], whole[name], atol=1e-3)


def test_depth_is_predicted_at_the_scale_too(tmp_path):
    cfg = tiny_depth_config(tmp_path, tmp_path)
    cfg.dump(tmp_path / "config.py")
    torch.save(dict(state_dict=perturb(MODELS.build(cfg.model), 0.05).state_dict()), tmp_path / "model.pth")
    plain, halving = (
        Inferencer(tmp_path / "config.py", tmp_path / "model.pth", scale=scale) for scale in (1, 0.5)
    )
    image = cv2.GaussianBlur(IMAGE, None, 2)
    larger, expected = cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC), plain(image)["depth"]
    errors = [np.abs(cv2.resize(each(larger)["depth"], (64, 48)) - expected).mean() for each in (halving, plain)]
    assert errors[0] < errors[1] / 4


@pytest.mark.parametrize("variant", ["het-vbll", None])
def test_overlapping_windows_fade_into_each_other(variant, tmp_path):
    image = np.tile(IMAGE, (1, 2, 1))[:, :112]
    model = Inferencer(*saved(tmp_path, variant=variant, test_cfg=SLIDE))
    found, left, right = (model(part, probs=True)["probs"] for part in (image, image[:, :64], image[:, 48:]))
    # The windows share columns 48 to 63. With equal weights, each map would jump by half their difference.
    for column, near, far in ((48, left[..., 48], right[..., 0]), (63, right[..., 15], left[..., 63])):
        assert np.abs(found[..., column] - near).mean() < 0.06 * np.abs(far - near).mean()


def test_a_scale_of_1_continues_a_run_and_another_has_another_id(files, tmp_path):
    save_image(IMAGE, tmp_path / "a.png")

    def run(folder, **options):
        result = predict(*files, tmp_path / "a.png", tmp_path / folder, outputs=["labels"], **options)
        return result.reused, json.loads((tmp_path / folder / "run.json").read_text())["model"]

    _, default = run("out")
    assert run("out", scale=1) == (1, default) and run("other", scale=0.5)[1] != default
    assert Image.open(tmp_path / "other/labels/a.png").size == (64, 48)
