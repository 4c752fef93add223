import shutil

import numpy as np
import pytest
import timm
import torch
from folder_helpers import init, quick_config, train, write_pairs
from helpers import SHARED, save_image, table_of
from mmengine import Config
from mmengine.runner import Runner
from mmseg.apis import inference_model, init_model
from mmseg.registry import DATASETS, MODELS
from PIL import Image

from mmseg_vbll import apis
from mmseg_vbll.apis.initialisation.splitting import check_no_test_folder
from mmseg_vbll.cli import main
from mmseg_vbll.errors import CheckpointError, ConfigError, DataError
from mmseg_vbll.io.listing import Pair, Pairing

BLACK, RED, WHITE = (0, 0, 0), (200, 30, 30), (255, 255, 255)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def loaded(config, split):
    """The labels that a split gives, by the image's first two letters."""
    cfg = Config.fromfile(config)
    dataset = DATASETS.build(dict(cfg[f"{split}_dataloader"].dataset, pipeline=cfg.test_pipeline))
    samples = [dataset[index]["data_samples"] for index in range(len(dataset))]
    return {sample.img_path.rpartition("/")[2][:2]: sample.gt_sem_seg.data[0].numpy() for sample in samples}


@pytest.mark.parametrize(
    ("images", "masks", "options"),
    [
        ("images/{}.jpg", "masks/{}.png", {}),
        ("Images/deep/{}.JPEG", "labels/deep/{}_mask.PNG", {}),
        ("images/SPLIT/{}.png", "annotations/SPLIT/{}.tif", {}),
        ("img_dir/SPLIT/{}_rgb.png", "ann_dir/SPLIT/{}_gt.png", {}),
        ("SPLIT/images/{}.jpg", "SPLIT/masks/{}.jpg.png", {}),
        ("images/SPLIT2017/{}_0000.png", "labels/SPLIT2017/{}.png", {}),
        ("SPLIT/{}.jpg", "SPLITannot/{}.png", {}),
        ("site/images/{}.png", "site/masks/{}.png", {}),
        ("photos/{}.png", "drawn/{}.png", dict(images="photos", masks="drawn")),
        ("{}.png", "{}_mask.png", dict(images=".", masks=".")),
    ],
)
def test_layouts_are_recognised_and_left_as_they_are(images, masks, options, root):
    for split in ("train", "val"):
        labels = write_pairs(root, images.replace("SPLIT", split), masks.replace("SPLIT", split), count=5)
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    config = init(root, **options).config
    found = {split: loaded(config, split) for split in ("train", "val")}
    assert all(found.values()) and sum(map(len, found.values())) == (10 if "SPLIT" in images else 5)
    assert all(np.array_equal((found["train"] | found["val"])[name], mask) for name, mask in labels.items())
    assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_cityscapes_gets_its_own_classes_and_no_blank_test_split(root):
    for split in ("train", "val", "test"):
        for kind in ("labelIds", "color", "instanceIds"):
            paths = f"leftImg8bit/{split}/ulm/{{}}_leftImg8bit.png", f"gtFine/{split}/ulm/{{}}_gtFine_{kind}.png"
            labels = write_pairs(root, *paths, (7, 26, 3) if kind == "labelIds" else (0, 1, 2), count=2)
    result = init(root)
    assert np.array_equal(loaded(result.config, "val")["n0"], np.array([0, 13, 255])[labels["n0"]])
    assert result.decisions["test"] == "the same as val" and "car=26" in result.decisions["classes"]


def test_the_split_is_seeded_and_new_files_move_no_old_one(root):
    write_pairs(root, count=10)
    other, config = set(loaded(init(root, seed=1).config, "val")), init(root).config
    held = set(loaded(config, "val"))
    assert len(held) == 2 and held != other and held == set(loaded(init(root).config, "val"))
    write_pairs(root, "images/x{}.png", "masks/x{}.png", count=10)
    assert set(loaded(config, "val")) - {"xn"} == held and not held & set(loaded(config, "train"))


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ((0, 255), {}, (0, 1)),
        ((0, 255), dict(classes=["soil", "weed"]), (0, 1)),
        ((0, 1, 255), {}, (0, 1, 255)),
        ((3, 7, 65535), {}, (0, 1, 255)),
        ((0, 1, 256), {}, (0, 1, 2)),
        ((0, 128, 255), dict(void=["none"]), (0, 1, 2)),
        ((0, 128, 255), dict(classes=["a,b,c"]), (0, 1, 2)),
        ((0, 2), dict(classes=["3"]), (0, 2)),
        ((0, 1, 2), dict(void=[0], classes=["a", "b"]), (255, 0, 1)),
        ((0, 1, 11), dict(void=[11]), (0, 1, 255)),
        ((BLACK, RED, WHITE), {}, (0, 1, 2)),
        ((BLACK, RED, WHITE), dict(classes=["w=#ffffff", "r=200,30,30"], void=["0,0,0"]), (255, 1, 0)),
        ((0, 1, 2, 255), dict(classes=["soil=0", "cell=rest"]), (0, 1, 1, 1)),
        (((0, 0, 0), (1, 1, 1), (2, 2, 2)), {}, (0, 1, 2)),
    ],
)
def test_the_mask_encoding_is_found(values, options, expected, root):
    labels = write_pairs(root, values=values)
    result = init(root, **options)
    assert all(
        np.array_equal(mask, np.array(expected)[labels[name]])
        for name, mask in loaded(result.config, "train").items()
    )
    assert ("two classes, and not as void" in result.decisions["classes"]) == (values == (0, 255))


def write_spots(root, values=(0, 1)):
    """Masks whose first value surrounds the second."""
    for name in write_pairs(root):
        save_image(
            np.array(values, np.uint8)[np.pad(np.ones((8, 8), int), [[12], [20]])], root / f"masks/{name}.png"
        )


def test_two_names_are_taken_in_the_order_of_the_indices_0_and_1(root):
    write_spots(root)
    cfg = Config.fromfile(init(root, classes=["sea", "ship"]).config)
    assert (cfg.classes, cfg.dataset.metainfo.background) == (["sea", "ship"], 0)
    assert "mask_values" not in cfg.dataset


@pytest.mark.parametrize(
    ("values", "names"), [((0, 1), "polyp,tissue"), ((1, 0), "sea,ship"), ((0, 255), "sea,ship")]
)
def test_two_names_that_may_be_swapped_need_their_values(values, names, root):
    write_spots(root, values)
    with pytest.raises(DataError, match="NAME=VALUE"):
        init(root, classes=names)


def test_test_tubes_are_no_test_set(root):
    def check(*folders):
        check_no_test_folder(root, Pairing([Pair(f"{folder}/a", root, ()) for folder in folders]), ())

    check("test_tubes", "TestTubes", "test-tube-racks", "test strips", "contest")
    for folder in ("test", "tests", "test_kvasir", "test_tuberculosis", "test_tubes_val", "test_tubes_test"):
        with pytest.raises(DataError, match=f"--train-on {folder}"):
            check(folder)


def test_palettes_that_differ_from_file_to_file_are_read_by_colour(root):
    labels = write_pairs(root)
    for shift, (name, mask) in enumerate(labels.items()):
        image = Image.fromarray((mask + shift) % 3)
        image.putpalette(np.roll([BLACK, RED, WHITE], shift, axis=0).ravel().tolist())
        image.save(root / f"masks/{name}.png")
    assert all(np.array_equal(mask, labels[name]) for name, mask in loaded(init(root).config, "train").items())


@pytest.mark.parametrize(
    ("values", "extra", "options", "flag"),
    [
        ((0, 128, 255), None, {}, "--void 255 or --void none"),
        ((0, 1), dict(values=(0, 255), count=2), {}, "--void 255, or --void none"),
        ((0, 1, 2), None, dict(classes=["a", "b"]), "--void"),
        ((BLACK, RED, WHITE), None, dict(classes=["a", "b", "c"]), "NAME=R,G,B"),
        ((0, 1, 255), None, dict(classes=["a", "b", "c"]), "--void 255 or --void none"),
        ((0, 1, 2), None, dict(void=["0,3,4"]), "Correct --void"),
        (range(200), None, {}, "--classes"),
        ((0, 1), dict(masks="labels/{}.png"), {}, "--masks"),
        ((0, 1), dict(masks="masks/{}_edge.png"), {}, "--mask-suffix"),
        ((5,), None, {}, "fewer than two classes"),
    ],
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(values, extra, options, flag, root):
    write_pairs(root, values=values)
    if extra:
        write_pairs(root, **extra)
    with pytest.raises(DataError, match=flag):
        init(root, **options)
    assert not list(root.parent.glob("*.py"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(overwrite=False), "--overwrite"),
        (dict(images="nowhere"), "--images and --masks"),
        (dict(classes=["a", "a"]), "repeated"),
        (dict(classes=["a=0", "b"]), "only some"),
        (dict(classes=["names.txt"]), "a file that exists"),
        (dict(void=["grey"]), "not understood"),
        (dict(crop=8), "--crop 8"),
        (dict(backbone="resnet1000"), "not a timm model"),
        (dict(weights="absent.pth"), "not a file"),
    ],
)
def test_bad_options_are_named(options, message, root):
    write_pairs(root)
    (root.parent / "mine.py").write_text("mine")
    with pytest.raises((ConfigError, DataError, CheckpointError), match=message):
        init(root, **options)
    assert (root.parent / "mine.py").read_text() == "mine"


def test_names_stay_text_in_the_config(root):
    names = ['a"); exit("', "{{ fileDirname }} {{_base_.x}} $crop", "it's \\ é=mc²"]
    write_pairs(root)
    (root / "names.txt").write_text("\r\n".join([*names, "", ""]), encoding="utf-8-sig")
    assert Config.fromfile(init(root, classes=[str(root / "names.txt")]).config).classes == names


def test_the_crop_and_schedule_follow_the_data_and_the_hardware(root):
    write_pairs(root, count=2)
    assert Config.fromfile(init(root).config).crop_size == (32, 32)
    for name in ("n0", "n1"):
        save_image(np.zeros((2000, 5000), np.uint8), root / f"images/{name}.png")
        save_image(np.eye(2000, 5000, dtype=np.uint8), root / f"masks/{name}.png")
    cpu, gpu = (Config.fromfile(init(root, steps=None, hardware=kind).config) for kind in ("cpu", "gpu"))
    assert (cpu.crop_size, gpu.crop_size) == ((256, 256), (512, 512)) and cpu.steps < gpu.steps


def test_three_commands_lead_from_deep_images_to_the_page(root, monkeypatch, capsys):
    write_pairs(root, values=(0, 255), deep=True)
    monkeypatch.chdir(root.parent)
    assert (
        main(["init", "data", "--out", "cells.py", "--backbone", "none", "--steps", "2", "--head", "t-vbll"]) == 0
    )
    printed = capsys.readouterr().out
    assert "--value-range" in printed and main(["check", "cells.py"]) == 0
    training, predicting = (
        line.replace("IMAGES", "data/images").split()[1:] for line in printed.splitlines()[-2:]
    )
    assert main(training) == 0 and main([*predicting, "--labels", "data/masks", "--write", "maps"]) == 0
    assert len(table_of(root.parent / "review")) == 4
    assert (
        main(["test", *predicting[1:3], "--tta", "--cfg-options", "default_hooks.uncertainty.test_images=0"]) == 0
    )

    # mmseg's own call reads the config's pipeline as training does.
    sample = inference_model(init_model(*predicting[1:3], device="cpu"), "data/images/n0.png")
    np.testing.assert_allclose(np.load("review/maps/n0.npz")["total"], sample.total_entropy.data[0], atol=1e-6)


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_vit", pytest.param("swin_tiny_patch4_window7_224", marks=pytest.mark.slow)]
)
def test_timm_models_train_from_a_local_file(name, root):
    write_pairs(root, count=2)
    weights, source = root.parent / "weights.pth", timm.create_model(name)
    torch.save(source.state_dict(), weights)
    runner = train(
        init(root, backbone=name, weights=weights, steps=1).config, **{"train_dataloader.batch_size": 2}
    )
    first = [next(p for p in model.parameters() if p.ndim == 4) for model in (runner.model.backbone, source)]
    torch.testing.assert_close(*first, atol=1e-4, rtol=0)
    torch.save(dict(other=torch.ones(1)), weights)
    with pytest.raises(CheckpointError, match="does not hold the weights"):
        init(root, backbone=name, weights=weights)


def test_a_folder_with_a_config_and_weights_serves_as_the_backbone(trained_stock, root):
    write_pairs(root)
    folder = root.parent / "encoder"
    folder.mkdir()
    shutil.copy(trained_stock.config, folder / "config.py")
    shutil.copy(trained_stock.checkpoint, folder / "model.pth")
    model = MODELS.build(Config.fromfile(init(root, backbone=str(folder)).config).model)
    model.init_weights()
    name = "backbone.layers.0.0.projection.weight"
    assert torch.equal(model.state_dict()[name], torch.load(folder / "model.pth")["state_dict"][name])
    with pytest.raises(CheckpointError, match="does not hold the weights of mit-b0"):
        init(root, backbone="mit-b0", weights=folder / "model.pth")


@pytest.mark.parametrize(
    ("backbone", "setting"), [("mit-b0", "init_cfg.checkpoint"), ("test_resnet", "overlay.file")]
)
def test_a_failed_download_says_how_to_give_a_file(backbone, setting, root, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    write_pairs(root)
    monkeypatch.setenv("TORCH_HOME", str(root.parent))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", offline)
    with pytest.raises(CheckpointError, match=f"no route.*--weights FILE.*{setting}=FILE"):
        train(init(root, backbone=backbone).config)


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "camvid").is_dir(), reason=f"no data in {SHARED}")
def test_real_data(tmp_path):
    camvid, nuclei = (apis.init(SHARED / name, tmp_path / f"{name}.py") for name in ("camvid", "nuclei"))
    assert [split.images for split in (*camvid.splits, *nuclei.splits)] == [367, 101, 233, 59, 17]
    assert quick_config(camvid.config).dataset.void_values == [11]


def save_with_palette(labels, colours, path):
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    image.save(path)


def test_one_index_in_two_colours_is_two_classes_and_a_typed_colour_is_no_index(root):
    labels = write_pairs(root, values=(0, 1))
    for (name, mask), colour in zip(labels.items(), (RED, BLACK) * 2, strict=True):
        save_with_palette(mask, [WHITE, colour], root / f"masks/{name}.png")
    assert Config.fromfile(init(root).config).palette == [list(BLACK), list(RED), list(WHITE)]
    for name, mask in labels.items():
        save_with_palette(mask + np.eye(32, 48), [WHITE, RED, BLACK], root / f"masks/{name}.png")
    assert Config.fromfile(init(root, void=["0,0,0"]).config).palette == [list(RED), list(WHITE)]


def test_a_palette_in_another_order_is_refused_later_too(root):
    labels = write_pairs(root)
    for name, mask in labels.items():
        save_with_palette(mask, [BLACK, RED, WHITE], root / f"masks/{name}.png")
    config = init(root).config
    save_with_palette(2 - labels["n1"], [WHITE, RED, BLACK], root / "masks/n1.png")
    (problem,) = apis.check(config).problems
    assert "n1.png shows class 0 as 255" in problem


def test_numbered_objects_are_not_taken_for_classes(root):
    for count in (3, 5, 8):
        for kind in ("images", "masks"):
            save_image(np.arange(64, dtype=np.uint8).reshape(8, 8) % count, root / f"{kind}/{count}.png")
    with pytest.raises(DataError, match="object=rest"):
        init(root)


def test_all_that_goes_unused_is_named(root):
    write_pairs(root, "train/images/{}.png", "train/masks/{}_mask.png", deep=True, count=9)
    write_pairs(root, "eval/images/{}.png", "eval/masks/{}_mask.png")
    shutil.copy(root / "train/masks/n1_mask.png", root / "train/masks/lost_mask.png")
    warnings = "\n".join(warning for split in init(root).splits for warning in split.warnings)
    assert all(part in warnings for part in ("eval/images", "lost_mask.png"))


@pytest.mark.slow
def test_a_config_that_changed_since_training_is_refused(root):
    write_pairs(root, deep=True)
    train(init(root, classes=["a", "b", "c"]).config)

    def changed(**options):
        quick_config(init(root, **options).config, load_from=str(root.parent / "work/iter_2.pth")).dump(
            root.parent / "new.py"
        )
        return root.parent / "new.py", root.parent / "work/iter_2.pth"

    files = changed(classes=["x=2", "y=1", "z=0"])
    with pytest.raises(CheckpointError, match="other meanings of the mask values 2, 0"):
        apis.predict(*files, root, root / "images/out", labels=root, outputs=["labels"])
    files = changed(classes=["x", "y", "z"])
    apis.predict(*files, root, root / "images/out", labels=root, outputs=["labels"])
    assert "share_z" in table_of(root / "images/out")["images/n0"] and apis.check(files[0]).problems == []
    files = changed(classes=["c", "b", "a"])
    for attempt in (lambda: apis.Inferencer(*files), Runner.from_cfg(Config.fromfile(files[0])).test):
        with pytest.raises(CheckpointError, match="c, a at other places"):
            attempt()
