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
from helpers import table_of
from mmengine import Config
from mmseg.registry import DATASETS, MODELS
from raster_helpers import CRS, NO_DATA, SIZE, TRANSFORM, VALID, write_geotiff, write_scenes

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.errors import DataError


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
    write_scenes(tmp_path / "data/val", 1)
    result = init(tmp_path / "data", bands=[6, 1, 2, 3])
    cfg, known = Config.fromfile(result.config), images[:, VALID][..., [5, 0, 1, 2]]
    np.testing.assert_allclose(cfg.load_image.mean, known.mean((0, 1)), rtol=1e-3)
    np.testing.assert_allclose(cfg.load_image.std, known.std((0, 1)), rtol=0.01)
    assert (cfg.load_image.picture_bands, cfg.load_image.band_count) == ([3, 2, 1], 6)
    assert list(result.splits[0].pixels.values()) == np.bincount(masks[:, VALID].ravel()).tolist()
    sample = DATASETS.build(cfg.val_dataloader.dataset)[0]
    assert np.array_equal(sample["data_samples"].gt_sem_seg.data[0], np.where(VALID, masks[0], 255))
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
    image = np.random.default_rng(0).integers(0, 256, (*SIZE, 4), dtype=np.uint8)
    image[..., 3] = fourth
    for path in root.glob("images/*"):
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
def test_the_graph_takes_bands_in_their_own_units(root, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "rgb.pth")
    config = init(root, backbone="test_resnet", weights=tmp_path / "rgb.pth", head="vbll").config
    train(config)
    files = config, tmp_path / "work/iter_2.pth"
    result = apis.export(*files, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(result.path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["format_version"], json.loads(metadata["bands"])) == ("2", [1, 2, 3, 4, 5, 6])
    assert [step["type"] for step in result.left_out] == ["test_cfg"]
    image = np.where(VALID[..., None], tifffile.imread(root / "images/n0.tif"), np.nan).astype(np.float32)
    labels, total = session.run(["labels", "total"], dict(image=image[None]))
    expected = apis.Inferencer(*files)(root / "images/n0.tif")
    assert np.array_equal(labels[0], expected["labels"])
    np.testing.assert_allclose(total[0], expected["total"], atol=1e-3)
