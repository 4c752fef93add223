"""The background, corrected drafts, the split and void, through `init`, `check` and `predict --labels`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from export_helpers import WRITERS, labels_by_stem
from folder_helpers import init, quick_config, write_pairs
from helpers import save_image, table_of
from mmengine import Config
from mmseg.registry import DATASETS, MODELS
from PIL import Image

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.errors import DataError

SPOT = np.zeros((32, 48), np.uint8)
SPOT[8:24, 8:24] = 1
SPOTS = SPOT + 2 * np.roll(SPOT, 16, 1)
STRIPES = np.broadcast_to(np.arange(48, dtype=np.uint8) // 16, SPOT.shape)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def picture(name):
    return np.random.default_rng(list(name.encode())).integers(0, 256, (*SPOT.shape, 3), np.uint8)


def write_data(root, values, labels=SPOT, names="abc", suffix="png"):
    for name in names:
        save_image(picture(name), root / f"images/{name}.png")
        save_image(np.array(values, np.uint8)[labels], root / f"masks/{name}.{suffix}")


def background_of(config):
    metainfo = DATASETS.build(Config.fromfile(config).val_dataloader.dataset).metainfo
    return None if metainfo["background"] is None else metainfo["classes"][metainfo["background"]]


@pytest.mark.parametrize(
    ("values", "labels", "options", "expected"),
    [
        ((0, 255), SPOT, dict(classes=["polyp=255", "tissue=0"]), "tissue"),
        ((255, 0), SPOT, dict(classes=["polyp=0", "mucosa=255"]), "mucosa"),
        (((255, 255, 255), (200, 0, 0)), SPOT, dict(classes=["a=200,0,0", "b=255,255,255"]), "b"),
        ((0, 1, 2), SPOTS, {}, "class_0"),
        ((0, 1, 2), SPOTS, dict(classes=["soil", "crop", "weed"]), "soil"),
        ((0, 1), SPOT, dict(classes=["nonforest", "forest"]), "nonforest"),
        ((0, 1, 2), SPOTS, dict(background="none"), None),
        ((0, 1, 2), STRIPES, dict(classes=["road", "car", "sky"]), None),
        ((0, 1, 2), STRIPES, dict(classes=["road", "Background", "sky"]), "Background"),
    ],
)
def test_the_background_is_settled_from_the_masks(values, labels, options, expected, root):
    write_data(root, values, labels)
    result = init(root, **options)
    assert background_of(result.config) == expected
    assert result.decisions["background"].startswith(expected or "none")


def test_inverted_masks_with_no_names_have_the_spot_as_foreground(root):
    write_data(root, (255, 0))
    config = init(root).config
    assert np.array_equal(
        np.array(Config.fromfile(config).classes)[labels_by_stem(config)["a"]] == "foreground", SPOT
    )
    assert background_of(config) == "background"


def test_two_classes_that_show_no_background_are_asked_about(root):
    write_data(root, (0, 255, 255), STRIPES)
    with pytest.raises(DataError, match="--background"):
        init(root, classes=["road=0", "field=255"])
    assert background_of(init(root, classes=["road=0", "field=255"], background="Field").config) == "field"


def test_what_no_shape_covers_is_the_background_under_any_name(root):
    WRITERS["coco"](root)
    assert background_of(init(root, classes=["street", "wall", "window"]).config) == "street"
    assert background_of(init(root, void=["background"]).config) is None


@pytest.mark.parametrize(
    ("values", "labels", "names"),
    [
        ((0, 1, 2), SPOTS, "crop weed rock"),
        ((0, 255), SPOT, "polyp tissue"),
        ((255, 0), SPOT, "background polyp"),
        ((1, 2), SPOT, "crop weed rock"),
    ],
)
def test_names_that_may_be_shifted_need_their_values(values, labels, names, root, capsys):
    write_data(root, values, labels)
    (root / "classes.txt").write_text(names.replace(" ", "\n"))
    for given in (names.split(), [str(root / "classes.txt")]):
        assert main(["init", str(root), "--out", str(root / "a.py"), "--classes", *given]) == 2
        assert "NAME=VALUE" in capsys.readouterr().err.replace("NAME,VALUE", "NAME=VALUE")


def blind_model(root, **options):
    """A model of `root`'s classes that predicts the background everywhere, so its errors are the foreground."""
    cfg = quick_config(init(root, **options).config)
    metainfo, model = cfg.dataset.metainfo.to_dict(), MODELS.build(cfg.model)
    with torch.no_grad():
        model.decode_head.conv_seg.bias[metainfo["background"]] = 1e3
    files = root.parent / "model.py", root.parent / "model.pth"
    cfg.dump(files[0])
    torch.save(dict(state_dict=model.state_dict(), meta=dict(dataset_meta=metainfo)), files[1])
    return files


@pytest.fixture(scope="module")
def polyps(tmp_path_factory):
    """JPEG masks whose background is the second class, a model of them, and its run on two new images."""
    root = tmp_path_factory.mktemp("polyps")
    write_data(root / "data", (0, 255), suffix="jpg")
    write_data(root / "new", (0, 255), names="xy")
    files = blind_model(root / "data", classes=["polyp=255", "tissue=0"])
    apis.predict(*files, root / "new/images", root / "run", outputs=["labels"])
    return root, files


def error_rates(files, images, labels, out, **options):
    apis.predict(*files, images, out, labels=labels, outputs=[], overwrite=True, **options)
    return {name: float(row["error_rate"]) for name, row in table_of(out).items()}


def test_masks_copied_over_drafts_keep_their_own_values(polyps, tmp_path):
    source, files = polyps
    apis.pick(shutil.copytree(source / "run", tmp_path / "run"), 2, "training", drafts := tmp_path / "drafts")
    save_image(255 * SPOT, drafts / "masks/x.png")
    for mask, share in ((1 - SPOT, SPOT.mean()), (0 * SPOT, 0)):
        save_image(mask, drafts / "masks/y.png")
        found = error_rates(files, source / "new/images", drafts, tmp_path / "out")
        assert found == pytest.approx(dict(x=SPOT.mean(), y=share), abs=1e-4)
    with pytest.raises(DataError, match="255 is read as void"):
        init(drafts)
    (drafts / "masks/y.png").rename(drafts / "masks/why.png")
    with pytest.raises(DataError, match=r"why\.png matches no image"):
        init(drafts)


@pytest.mark.parametrize("place", ["", "site"])
def test_corrected_drafts_are_joined_by_class_name(place, polyps, root):
    source, _ = polyps
    shutil.copytree(source / "data", root / place)
    earlier = shutil.copy(init(root, classes=["tissue=0", "polyp=255"]).config, root.parent / "earlier.py")
    apis.pick(shutil.copytree(source / "run", root.parent / "run"), 2, "training", root / "to_label")
    for name in "xy":
        save_image(1 - SPOT, root / f"to_label/masks/{name}.png")
    # A config of `*/images` takes the new folder with no new `init`.
    for config in [init(root).config, *[earlier] * bool(place)]:
        found, result = labels_by_stem(config), apis.check(config)
        assert sorted(found) == [*"abcxy"] and all(np.array_equal(labels, SPOT) for labels in found.values())
        assert not result.problems and sum([*own.pixels.values()][1] for own in result.splits) == 5 * SPOT.sum()


def test_drafts_of_shapes_are_joined_too_and_other_names_are_refused(polyps, root):
    source, _ = polyps
    shutil.copytree(source / "data", root)
    apis.pick(shutil.copytree(source / "run", root.parent / "run"), 2, "training", root / "more", format="labelme")
    found = labels_by_stem(init(root, classes=["polyp=255", "tissue=0"]).config)
    assert np.array_equal(found["a"], 1 - SPOT) and (found["x"] == 1).all()
    with pytest.raises(DataError, match=r"has 'polyp'.*--classes"):
        init(root, classes=["tissue=0", "ulcer=255"])


def test_exact_masks_among_jpeg_are_never_thresholded_away(root):
    write_data(root, (0, 255), suffix="jpg")
    write_data(root, (0, 1), names="x")
    config = init(root).config
    assert np.array_equal(labels_by_stem(config)["x"], SPOT)
    with pytest.raises(DataError, match=r"x.png holds value 1 .*drafts.json"):
        init(root, classes=["polyp=255", "tissue=0"])
    write_data(root, (0, 38), names="x")
    assert "x.png holds value 38" in apis.check(config).problems[0]


def save_raster(values, path, **tags):
    about = dict(count=1, dtype=values.dtype, crs="EPSG:25833", transform=rasterio.Affine(1, 0, 0, 0, -1, 99))
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], **about, **tags) as file:
        file.write(values, 1)


@pytest.mark.parametrize(
    ("void", "dtype", "tags"),
    [(3, "u1", dict(nodata=3, nbits=2)), (np.nan, "f4", dict(nodata=np.nan)), (-3.4028235e38, "f4", {})],
)
def test_a_masks_no_data_is_void(void, dtype, tags, root):
    for name in "abc":
        save_image(picture(name), root / f"images/{name}.png")
        save_raster(np.array([0, 1, void], dtype)[SPOTS], root / f"masks/{name}.tif", **tags)
    assert np.array_equal(labels_by_stem(init(root).config)["a"], np.array([0, 1, 255])[SPOTS])


def test_labels_have_the_void_of_init_and_a_mask_may_be_as_large_as_its_image(root, tmp_path):
    write_data(root, (0, 1))
    files = blind_model(root)
    for name, (void, dtype) in dict(a=(-1, "i2"), b=(65535, "u2"), c=(255, "u1")).items():
        save_raster(np.array([0, 1, void], dtype)[SPOTS], tmp_path / f"masks/{name}.tif")
    save_raster(picture("c")[..., 0], image := tmp_path / "c.tif")
    shutil.copystat(image, tmp_path / "masks/c.tif")
    assert image.stat().st_size == (tmp_path / "masks/c.tif").stat().st_size
    found = error_rates(files, [*root.glob("images/[ab].png"), image], tmp_path / "masks", tmp_path / "out")
    assert list(found.values()) == pytest.approx([SPOT.sum() / (SPOTS < 2).sum()] * 3, abs=1e-4)
    write_data(root, (0, 255), names="b")
    with pytest.raises(DataError, match=r"b.png holds no label but 0 and 255"):
        error_rates(files, root / "images", root / "masks", tmp_path / "out")


def split_of(config):
    cfg = Config.fromfile(config)
    datasets = {split: DATASETS.build(cfg[f"{split}_dataloader"].dataset) for split in ("train", "val")}
    return {
        Path(dataset.get_data_info(index)["img_path"]).stem: split
        for split, dataset in datasets.items()
        for index in range(len(dataset))
    }


def test_copies_stay_together_and_later_images_move_none(root):
    names = [f"n{index}" for index in range(12)]
    write_data(root, (0, 1), names=names)
    first = split_of(init(root).config)
    write_data(root, (0, 1), names=[f"m{index}" for index in range(9)])
    for name in names:
        for copy, change in {f"0{name}": np.copy, f"{name}'s twin": np.fliplr}.items():
            save_image(change(picture(name)), root / f"images/{copy}.png")
            save_image(SPOT, root / f"masks/{copy}.png")
    second = split_of(apis.init(root, root.parent / "other.py", backbone="none").config)
    assert all(second[own] == first[name] for name in names for own in (name, f"0{name}", f"{name}'s twin"))


def test_roboflows_augmented_copies_stay_together(root):
    write_data(root, (0, 1), names=[f"{image}_jpg.rf.{copy}" for image in range(9) for copy in "abc"])
    found = split_of(init(root).config)
    assert len({(name[0], split) for name, split in found.items()}) == 9 and "val" in found.values()


def test_a_split_of_few_images_is_kept_when_the_config_is_replaced(root):
    write_data(root, (0, 1), names="ab")
    first = split_of(init(root).config)
    write_data(root, (0, 1), names=map(str, range(100, 116)))
    second = split_of(init(root, val_share=0.5).config), split_of(init(root).config)
    half, fifth = ([*own.values()].count("val") for own in second)
    assert first.items() < second[1].items() and fifth < min(half, 7)


@pytest.mark.parametrize("folders", [[""] * 6, ["train"] * 4 + ["val"] * 2])
def test_images_of_a_fixed_camera_are_no_copies(folders, root):
    for place, folder in enumerate(folders):
        image = picture("part" if place else "other") // 2 + 20
        image[9, place] += 20
        save_image(image, root / folder / f"images/{place}.png")
        save_image(SPOT, root / folder / f"masks/{place}.png")
    found = [*split_of(init(root, val_share=0.5).config).values()]
    assert len(found) == 6 and min(map(found.count, ("train", "val"))) > 1


def test_a_folder_that_may_be_a_test_set_is_asked_about(root):
    for site in ("valley", "testing_site"):
        write_data(root / site, (0, 1), names=[site, site[0]])
    with pytest.raises(DataError, match=r"--train-on testing_site\.$"):
        init(root)
    assert len(split_of(init(root, train_on=["testing_site"]).config)) == 4


@pytest.mark.parametrize("dataset", ["FolderSegDataset", "BaseSegDataset"])
def test_unlike_palettes_and_shared_masks_are_problems(dataset, root):
    write_data(root, (0, 1))
    settings = dict(type=dataset, data_root=str(root), img_suffix=".png", metainfo=dict(classes=["a", "b"]))
    settings |= dict(data_prefix=dict(img_path="images", seg_map_path="masks"))
    settings["pipeline"] = [dict(type="LoadScaledImage"), dict(type="LoadAnnotations")]

    def problems():
        model = dict(decode_head=dict(num_classes=2))
        Config(dict(model=model, train_dataloader=dict(dataset=settings))).dump(root / "config.py")
        return " ".join(apis.check(root / "config.py").problems)

    assert not problems()
    for name, colour in dict(a=[255, 0, 0], b=[0, 255, 0]).items():
        mask = Image.fromarray(SPOT)
        mask.putpalette([0, 0, 0, *colour])
        mask.save(root / f"masks/{name}.png")
    assert "unlike palettes" in problems()
    write_data(root, (0, 1))
    save_raster(np.where(SPOTS == 2, 0, 9).astype("u1"), root / "images/c.png", nodata=0)
    assert ("pixels with no data" in problems()) == (dataset == "BaseSegDataset")
    if dataset == "FolderSegDataset":
        save_image(picture("other"), root / "images/a.jpg")
        save_image(SPOT, root / "masks/b_1.png")
        assert "a.png would serve several images" in problems() and "b_1.png may be a second mask" in problems()


def test_a_failed_or_late_init_leaves_the_earlier_config_and_sheet(root, monkeypatch):
    write_pairs(root)
    result = init(root)
    before = [path.read_bytes() for path in (result.config, result.contact_sheet)]

    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Image.Image, "save", full_disk)
        init(root, steps=7)
    assert before == [path.read_bytes() for path in (result.config, result.contact_sheet)]

    # The other `init` finishes while this one reads the masks.
    other, read = root.parent / "other.py", Image.open
    monkeypatch.setattr(Image, "open", lambda *args: (other.write_text("theirs"), read(*args))[1])
    with pytest.raises(DataError, match="--overwrite"):
        apis.init(root, other, backbone="none")
    assert other.read_text() == "theirs"
