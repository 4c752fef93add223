"""Six bands with no-data corners, through every command."""

import json
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import rasterio
import tifffile
import timm
import torch
from dinov2_helpers import short_fits
from folder_helpers import init, quick_config, train
from helpers import table_of, unformatted_config
from mmengine import Config
from mmseg.registry import DATASETS, MODELS
from PIL import Image
from raster_helpers import BAND_NAMES, CRS, NO_DATA, SIZE, TRANSFORM, VALID, write_geotiff, write_scenes
from rasterio.enums import ColorInterp

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.errors import CheckpointError, DataError


@pytest.fixture
def root(tmp_path):
    write_scenes(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, tiny_dinov2):
    root = tmp_path_factory.mktemp("bands") / "data"
    images, masks = write_scenes(root)
    with short_fits():
        result = apis.fit(init(root, backbone=str(tiny_dinov2.folder)).config, None, root.parent / "fitted")
    return SimpleNamespace(root=root, images=images, masks=masks, files=(result.config, result.checkpoint))


def test_init_measures_each_band_where_there_is_data(tmp_path):
    images, masks = write_scenes(tmp_path / "data/train")
    val_mask = write_scenes(tmp_path / "data/val", 1, seed=1)[1][0]
    result = init(tmp_path / "data", bands=[6, 1, 2, 3])
    cfg, known = Config.fromfile(result.config), images[:, VALID][..., [5, 0, 1, 2]]
    np.testing.assert_allclose(cfg.load_image.mean, known.mean((0, 1)), rtol=1e-3)
    np.testing.assert_allclose(cfg.load_image.std, known.std((0, 1)), rtol=0.01)
    assert (cfg.load_image.picture_bands, cfg.load_image.band_count) == ([3, 2, 1], 6)
    assert list(result.splits[0].pixels.values()) == np.bincount(masks[:, VALID].ravel()).tolist()
    sample = DATASETS.build(cfg.val_dataloader.dataset)[0]
    assert np.array_equal(sample["data_samples"].gt_sem_seg.data[0], np.where(VALID, val_mask, 255))
    assert sample["inputs"].shape == (4, *SIZE)
    np.testing.assert_allclose(sample["inputs"][:, 0, 0], sample["inputs"][:, VALID].mean(1), atol=1e-5)
    assert DATASETS.build(cfg.train_dataloader.dataset)[0]["inputs"].shape[0] == 4


@pytest.mark.parametrize(
    ("values", "options", "void"),
    [((0, 1, 2), {}, [0]), ((0, 1), {}, []), ((0, 1, 2), dict(classes=[*"abc"]), [])],
)
def test_a_masks_own_no_data_is_void_unless_it_is_needed_as_a_class(values, options, void, root):
    # No class has the value in the corner, where the image has no data.
    labels = np.where(VALID, np.resize(values, SIZE[1] // 8).repeat(8), -7).astype("i2")
    for path in root.glob("masks/*"):
        write_geotiff(path, labels, nodata=0)
    write_geotiff(root / "images/n0.tif", np.full((*SIZE, 6), NO_DATA, "i2"), nodata=NO_DATA)
    cfg = Config.fromfile(init(root, **options).config)
    assert (cfg.dataset.void_values, len(cfg.classes)) == (void, len(values) - len(void))
    found = [
        sample["data_samples"].gt_sem_seg.data[0]
        for sample in DATASETS.build(cfg.val_dataloader.dataset | dict(holdout=None))
    ]
    assert (found[0] == 255).all() and np.array_equal(found[1] == 255, np.isin(labels, [-7, *void]))


@pytest.mark.parametrize(("fourth", "bands"), [(np.arange(48) + 100, 4), (255, 0)])
def test_a_fourth_band_that_is_called_alpha_is_used_if_it_holds_measurements(fourth, bands, root):
    images = np.random.default_rng(0).integers(0, 256, (5, *SIZE, 4), dtype=np.uint8)
    images[..., 3] = fourth
    for path, image in zip(root.glob("images/*"), images, strict=True):
        write_geotiff(path, image)
    assert len(Config.fromfile(init(root).config).load_image.get("mean", ())) == bands


@pytest.mark.parametrize(
    ("name", "values", "profile", "cause"),
    [
        ("images/n1.tif", np.ones((*SIZE, 5), "i2"), {}, "Most images have 6 bands"),
        ("images/n1.tif", np.full((*SIZE, 6), NO_DATA, "i2"), {}, "--no-data=-9999"),
        ("masks/n1.tif", np.ones(SIZE, "u1"), dict(crs="EPSG:4326"), "another grid"),
    ],
)
def test_init_refuses_a_file_that_is_unlike_the_rest(name, values, profile, cause, root):
    write_geotiff(root / name, values, **profile)
    with pytest.raises(DataError, match=cause):
        init(root)


@pytest.mark.parametrize("name", ["mit-b0", "test_resnet"])
def test_a_pretrained_stem_answers_six_bands_as_it_did_three(name, root):
    plain = dict(type="MixVisionTransformer", embed_dims=32, num_layers=[2] * 4, num_heads=[1, 2, 5, 8])
    source = MODELS.build(plain) if name == "mit-b0" else timm.create_model(name)
    torch.save(source.state_dict(), root.parent / "rgb.pth")
    model = MODELS.build(Config.fromfile(init(root, backbone=name, weights=root.parent / "rgb.pth").config).model)
    model.init_weights()
    old, new = (next(m for m in net.modules() if isinstance(m, torch.nn.Conv2d)) for net in (source, model))
    image = torch.randn(1, 3, 16, 16)
    torch.testing.assert_close(new(image.repeat(1, 2, 1, 1)), old(image))


def test_predict_learns_from_the_last_band_and_keeps_the_grid(fitted, tmp_path):
    inputs = [*fitted.files, fitted.root / "images", "--labels", fitted.root / "masks", "--out", tmp_path]
    assert main(["predict", *map(str, inputs), "--write", "labels,maps", "--probs"]) == 0
    labels = np.stack([rasterio.open(tmp_path / f"labels/n{index}.tif").read(1) for index in range(5)])
    right = (labels == fitted.masks)[:, VALID]
    assert right.mean() > 0.9 and (labels[:, ~VALID] == 255).all()
    assert json.loads((tmp_path / "metrics.json").read_text())["aAcc"] == pytest.approx(
        100 * right.mean(), abs=0.01
    )
    assert float(table_of(tmp_path)["n0"]["share_class_0"]) == pytest.approx((labels[0, VALID] == 0).mean(), 1e-4)

    stored = np.load(tmp_path / "maps/n0.npz")
    with rasterio.open(tmp_path / "maps/n0.tif") as file:
        assert (file.crs, file.transform, file.descriptions[-1]) == (CRS, TRANSFORM, "probs_2_class_2")
        np.testing.assert_array_equal(file.read(1 + file.descriptions.index("epistemic")), stored["epistemic"])
    assert all(np.array_equal(np.isnan(stored[name]), ~VALID) for name in stored if name != "probs")

    model, image = apis.Inferencer(*fitted.files), fitted.images[0]
    reordered = apis.Inferencer(*fitted.files, bands=[6, 5, 4, 3, 2, 1], no_data=NO_DATA)(image[..., ::-1])
    arrays = [np.where(VALID[..., None], image, np.nan), np.ma.masked_equal(image, NO_DATA)]
    for maps in (reordered, *model([fitted.root / "images/n0.tif", *arrays])):
        assert np.array_equal(maps["labels"], labels[0])
        np.testing.assert_allclose(maps["total"], stored["total"], atol=1e-4)


@pytest.fixture(scope="module")
def model(fitted):
    return apis.Inferencer(*fitted.files)


@pytest.fixture(scope="module")
def first_maps(fitted, model):
    return model(fitted.root / "images/n0.tif")


def scene(path, image, gain=1, shift=0, order=range(6), names=BAND_NAMES, dtype="i2", **band_tags):
    """A training scene, stored as image × gain + shift, with its bands in that order."""
    values = np.where(VALID[..., None], image * float(gain) + shift, NO_DATA).astype(dtype)[..., list(order)]
    names = names and [names[index] for index in order]
    return write_geotiff(path, values, names, band_tags=band_tags, nodata=NO_DATA)


@pytest.mark.parametrize(
    "stored",
    [
        dict(shift=1000, offsets=-1000),
        dict(gain=4, shift=-500, scales=0.25, offsets=125),
        dict(gain=1000, scales=0.001, dtype="i4"),
        dict(scales=0.0001),
        dict(order=[5, 2, 1, 0, 3, 4], shift=np.arange(6) * 900, offsets=[-4500, -1800, -900, 0, -2700, -3600]),
        dict(order=[3, 0, 1, 2, 3, 4, 5], names=[name.upper() for name in BAND_NAMES]),
        dict(names=[f"Band {number}" for number in range(1, 7)], units="m"),
        dict(names=()),
    ],
    ids=str,
)
def test_a_scene_that_is_stored_in_another_way_gives_the_same_maps(stored, fitted, model, first_maps, tmp_path):
    found = model(scene(tmp_path / "a.tif", fitted.images[0], **stored))
    np.testing.assert_allclose(found["total"], first_maps["total"], atol=1e-3)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (dict(names=[*BAND_NAMES[:5], "thermal"]), "has the bands blue.*thermal, but the model reads"),
        (dict(shift=1000, scales=0.0001, offsets=-0.1), "has scale 0.0001 and offset -0.1.*gdal_edit"),
    ],
)
def test_a_scene_whose_tags_leave_a_doubt_is_refused(stored, cause, fitted, model, tmp_path):
    with pytest.raises(DataError, match=f"a.tif {cause}"):
        model(scene(tmp_path / "a.tif", fitted.images[0], **stored))


@pytest.mark.parametrize("how", ["rounded", "by band", "NODATA_VALUES", "mask file"])
def test_no_data_is_gdals_mask(how, fitted, model, first_maps, tmp_path):
    fills = np.full(6, np.finfo("f4").min) if how == "rounded" else np.arange(6, dtype="f4") - 7
    path = write_geotiff(tmp_path / "a.tif", np.where(VALID[..., None], fitted.images[0], fills).astype("f4"))
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(path, "r+") as file:
        if how == "rounded":
            file.nodata = -3.40282e38
        elif how == "NODATA_VALUES":
            file.update_tags(NODATA_VALUES="-7 -6 -5 -4 -3 -2")
        elif how == "mask file":
            file.write_mask(VALID)
    if how == "by band":
        band = '<PAMRasterBand band="{}"><NoDataValue>{}</NoDataValue></PAMRasterBand>'
        bands = "".join(band.format(*entry) for entry in enumerate(fills, start=1))
        (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    with rasterio.open(path) as file:
        assert np.array_equal(file.read_masks(2) > 0, VALID)
    assert np.array_equal(model(path)["labels"], first_maps["labels"])


def inputs_of(config):
    dataset = DATASETS.build(Config.fromfile(config).val_dataloader.dataset | dict(holdout=None))
    return np.stack([sample["inputs"] for sample in dataset])


def test_training_scenes_that_are_stored_in_unlike_ways_are_read_alike(root):
    expected, images = inputs_of(init(root).config), write_scenes(root)[0]
    scene(root / "images/n0.tif", images[0], shift=1000, offsets=-1000)
    scene(root / "images/n1.tif", images[1], order=range(5, -1, -1))
    scene(root / "images/n2.tif", images[2], scales=0.0001)
    np.testing.assert_allclose(inputs_of(init(root).config), expected, atol=1e-3)


def test_scenes_with_no_tags_among_tagged_training_scenes(root):
    expected, images = inputs_of(init(root).config), write_scenes(root)[0]
    for index, image in enumerate(images):
        scene(root / f"images/n{index}.tif", image, shift=1000, offsets=-1000, units="K")
    config = init(root).config
    scene(root / "images/n0.tif", images[0])
    np.testing.assert_allclose(inputs_of(config), expected, atol=1e-3)
    for stored, cause in [(dict(shift=1000), "has no scale or offset"), (dict(units="degC"), "is in degC")]:
        scene(root / "images/n0.tif", images[0], **stored)
        with pytest.raises(DataError, match=f"n0.tif {cause}"):
            inputs_of(config)


@pytest.mark.parametrize("training", ["plain", "tagged", "gone"])
def test_a_model_that_recorded_no_tags_predicts_as_it_learned(training, fitted, first_maps, root, tmp_path):
    cfg, saved = unformatted_config(fitted.files[0]), torch.load(fitted.files[1], weights_only=True)
    for dataset in (cfg.train_dataloader.dataset, cfg.val_dataloader.dataset, cfg.test_dataloader.dataset):
        del dataset.pipeline[0]["band_tags"]
        dataset.data_root = str(tmp_path / "gone" if training == "gone" else root)
    del saved["meta"]["vbll_data"]["band_tags"], saved["meta"]["vbll_data"]["dimmest"]
    saved["meta"].pop("cfg", None)
    files = tmp_path / "old.py", tmp_path / "old.pth"
    files[0].write_text(cfg.pretty_text), torch.save(saved, files[1])
    for index, image in enumerate(fitted.images if training == "tagged" else ()):
        scene(root / f"images/n{index}.tif", image, offsets=-1000)
    old, expected = apis.Inferencer(*files), first_maps["labels"]
    same, higher = (
        scene(tmp_path / f"{shift}.tif", fitted.images[0], shift=shift, offsets=-1000) for shift in (0, 1000)
    )
    assert np.array_equal(old(higher if training == "plain" else same)["labels"], expected)
    if training == "gone":
        with pytest.raises(DataError, match="do not show which is right"):
            old(higher)


@pytest.mark.parametrize("key", ["mean", "std", "bands"])
def test_a_config_that_reads_bands_in_another_way_than_its_checkpoint_is_refused(key, fitted, tmp_path):
    cfg = unformatted_config(fitted.files[0])
    cfg.test_dataloader.dataset.pipeline[0][key] = [6, 5, 4, 3, 2, 1]
    (config := tmp_path / "changed.py").write_text(cfg.pretty_text)
    with pytest.raises(CheckpointError, match=rf"model.pth was trained with {key}=.*config has \[6"):
        apis.predict(config, fitted.files[1], fitted.root / "images", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["ours", "mmseg 1", "mmseg 0"])
def test_changed_normalisation_is_refused_for_each_kind_of_checkpoint(kind, trained, tmp_path):
    cfg, saved = unformatted_config(trained.config), torch.load(trained.checkpoint, weights_only=True)
    own = cfg.model.data_preprocessor
    metas = {
        "mmseg 1": dict(cfg=f"open({str(tmp_path / 'ran')!r}, 'w')\n{cfg.pretty_text}"),
        "mmseg 0": dict(config=f"img_norm_cfg = dict(mean={own.mean}, std={own.std}, to_rgb=True)"),
    }
    torch.save(dict(state_dict=saved["state_dict"], meta=metas.get(kind, saved["meta"])), tmp_path / "a.pth")
    apis.Inferencer(trained.config, tmp_path / "a.pth")
    own.update(mean=[0, 0, 0], bgr_to_rgb=False)
    (tmp_path / "changed.py").write_text(cfg.pretty_text)
    with pytest.raises(CheckpointError, match=r"mean=.*has \[0.0, 0.0, 0.0\]; and with bgr_to_rgb=True"):
        apis.Inferencer(tmp_path / "changed.py", tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_an_rgb_model_follows_the_colours_and_the_offset_that_a_file_states(trained, data_root, tmp_path):
    model, rgb = (
        apis.Inferencer(trained.config, trained.checkpoint),
        np.asarray(Image.open(data_root / "val/0.png")),
    )
    colours = [ColorInterp.blue, ColorInterp.green, ColorInterp.red]
    files = [
        write_geotiff(tmp_path / "a.tif", rgb[..., ::-1], band_tags=dict(colorinterp=colours)),
        write_geotiff(tmp_path / "b.tif", rgb[..., ::-1], ["Blue", "Green", "Red"]),
        write_geotiff(tmp_path / "c.tif", rgb + np.uint16(1000), band_tags=dict(offsets=-1000)),
    ]
    expected = model(rgb)["total"]
    for found in model(files):
        np.testing.assert_array_equal(found["total"], expected)
    with pytest.raises(DataError, match=r"d\.tif has 6 bits"):
        model(write_geotiff(tmp_path / "d.tif", rgb // 4, nbits=6))


def test_a_picture_in_smaller_units_is_refused_and_a_dark_frame_is_not(trained, tmp_path):
    files, noise = (trained.config, trained.checkpoint), np.random.default_rng(0).normal(0, 10, SIZE)
    cfg, ramp = unformatted_config(trained.config), np.add.outer(*map(np.arange, SIZE)) / 86
    cfg.test_dataloader.dataset.pipeline[0] = dict(type="LoadScaledImage", value_range=(2000, 60000))
    (config := tmp_path / "deep.py").write_text(cfg.pretty_text)
    model, smaller = apis.Inferencer(config, files[1]), ((2000 + 58000 * ramp) / 16).astype("u2")
    with pytest.raises(DataError, match=r"in other units.*--value-range"):
        model(smaller)
    dark, dim = (3000 + noise).astype("u2"), (2000 + 3000 * ramp).astype("u2")
    assert [maps["labels"].shape for maps in model([dark, dim])] == [SIZE, SIZE]
    assert apis.Inferencer(config, files[1], value_range=(2000, 60000))(smaller)["labels"].shape == SIZE


@pytest.mark.parametrize(
    ("void", "dtype", "options"),
    [(3, "u1", dict(nbits=2)), (np.nan, "f4", {}), (-3.4028235e38, "f4", {})],
)
def test_a_mask_has_the_values_and_the_no_data_that_gdal_reads(void, dtype, options, root):
    labels = np.resize([0, 1, 2, 255], SIZE[1] // 4).repeat(4) * np.ones(SIZE, int)
    stored = np.where(labels == 255, void, labels).astype(dtype)
    for path in root.glob("masks/*"):
        write_geotiff(path, stored, nodata=void, crs="EPSG:32640+5773", **options)
    cfg = Config.fromfile(init(root).config)
    assert list(cfg.classes)[1:] == ["class_1", "class_2"]
    found = DATASETS.build(cfg.val_dataloader.dataset)[0]["data_samples"].gt_sem_seg.data[0]
    assert np.array_equal(found, np.where(VALID, labels, 255))


def test_a_rerun_redoes_what_the_first_format_lacked_and_what_a_world_file_changes(fitted, tmp_path):
    image = write_geotiff(tmp_path / "a.tif", fitted.images[0], nodata=NO_DATA)

    def reused(**options):
        return apis.predict(*fitted.files, image, tmp_path / "out", outputs=["labels"], **options).reused

    assert (reused(), reused()) == (0, 1)
    record = json.loads(np.load(tmp_path / "out/records/a.npz")["record"].item())
    newer = ("version", "georeferenced", "geotiff_checksum")
    np.savez(tmp_path / "out/records/a.npz", record=json.dumps({k: record[k] for k in record if k not in newer}))
    (tmp_path / "out/labels/a.tif").unlink()
    assert reused() == 0 and (tmp_path / "out/labels/a.tif").exists()
    (tmp_path / "a.tfw").write_text("1\n0\n0\n-1\n5\n5\n")
    assert (reused(), reused()) == (0, 1)
    with pytest.raises(DataError, match="other settings"):
        reused(bands=[2, 1, 3, 4, 5, 6])


@pytest.mark.slow
def test_training_writes_geotiffs_and_a_second_opinion_sees_every_band(root, tiny_dinov2, tmp_path):
    config = init(root).config
    train(config, **{"train_cfg.val_interval": 2, "default_hooks.uncertainty.val_images": 1})
    (written,) = tmp_path.glob("work/*/uncertainty/val/iter_2/labels/*.tif")
    assert np.array_equal(rasterio.open(written).read_masks(1) > 0, VALID)
    files = tmp_path / "narrow.py", tmp_path / "work/iter_2.pth"
    quick_config(config).dump(files[0])
    with short_fits():
        pooled = apis.fit(*files, tmp_path / "pooled", second_opinion=tiny_dinov2.folder)
    assert pooled.after.miou > 2 * pooled.before.miou


@pytest.mark.slow
@pytest.mark.onnx_export
@pytest.mark.exhaustive
def test_the_graph_takes_bands_in_their_own_units(root, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "rgb.pth")
    config = init(root, backbone="test_resnet", weights=tmp_path / "rgb.pth", head="vbll").config
    train(config)
    files = config, tmp_path / "work/iter_2.pth"
    result = apis.export(*files, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(result.path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["format_version"], json.loads(metadata["bands"])) == ("2", [1, 2, 3, 4, 5, 6])
    assert result.left_out == []
    image = np.where(VALID[..., None], tifffile.imread(root / "images/n0.tif"), np.nan).astype(np.float32)
    labels, total = session.run(["labels", "total"], dict(image=image[None]))
    expected = apis.Inferencer(*files)(root / "images/n0.tif")
    assert np.array_equal(labels[0], expected["labels"])
    np.testing.assert_allclose(total[0], expected["total"], atol=1e-3)


def test_a_bright_scene_is_shown_in_its_own_contrast(fitted, tmp_path):
    # From 3 to 9 deviations above the training images, rising to the right.
    image = (1000 * np.arange(1, 7) + np.linspace(150, 450, 128)[:, None] * np.ones((48, 1, 1))).astype("i2")
    path = write_geotiff(tmp_path / "a.tif", image, BAND_NAMES, nodata=NO_DATA)
    apis.predict(*fitted.files, path, tmp_path / "out", outputs=["panels"])
    # The panel's first tile.
    shown = np.asarray(Image.open(tmp_path / "out/panels/a.png"))[100, 20:380, 0]
    np.testing.assert_allclose(shown, np.linspace(0, 255, 360), atol=4)
