"""`check`, and the same checks at the start of a run."""

import numpy as np
import pytest
import torch
from folder_helpers import init, quick_config, train, write_pairs
from helpers import save_image
from mmengine.runner import Runner
from mmseg.datasets import LoadAnnotations
from mmseg.registry import DATASETS
from PIL import Image

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.datasets import scan
from mmseg_vbll.datasets.settings import is_mask_step
from mmseg_vbll.datasets.validation import check_datasets
from mmseg_vbll.errors import DataError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def write_splits(root, values=(0, 1, 2)):
    for split in ("train", "val"):
        labels = write_pairs(root, f"images/{split}/{{}}.png", f"masks/{split}/{{}}.png", values)
    return labels


def edited(config, **options):
    """With the default void, which is the one that a stock dataset has."""
    cfg = quick_config(config, **options)
    for split in ("train", "val", "test"):
        cfg[f"{split}_dataloader"].dataset.pop("void_values", None)
    cfg.dump(config.with_name("edited.py"))
    return config.with_name("edited.py")


def on_datasets(**settings):
    return {
        f"{split}_dataloader.dataset.{key}": value
        for split in ("train", "val", "test")
        for key, value in settings.items()
    }


def test_every_problem_is_listed_at_once_before_any_training(root, capsys):
    labels = write_splits(root)
    config = init(root).config
    (root / "masks/train/n0.png").rename(root / "masks/train/lost.png")
    save_image(labels["n1"][:30], root / "masks/train/n1.png")
    Image.fromarray(labels["n2"]).save(root / "masks/train/n2.png", "JPEG")
    (root / "images/val/n0.png").write_bytes(b"")
    save_image(labels["n1"] + 5, root / "masks/val/n1.png")
    save_image(labels["n2"], root / "masks/val/n2.tif")
    causes = [
        "n0.png has no mask",
        "n1.png is 48×30",
        "n2.png has lossy",
        "cannot be read",
        "holds value",
        "several masks",
    ]

    assert main(["check", str(config)]) == 1
    printed = capsys.readouterr()
    assert "Problems: 6" in printed.out and "lost.png" in printed.err
    with pytest.raises(DataError, match="6 problems") as refusal:
        train(config)
    assert all(cause in printed.out and cause in str(refusal.value) for cause in causes)
    assert not list(root.parent.glob("work/*.pth"))
    with pytest.raises(DataError, match="3 problems"):
        Runner.from_cfg(quick_config(config)).test()


def test_frequencies_and_clutter_are_counted(root):
    labels = np.stack(list(write_splits(root, (0, 1, 255)).values()))
    for clutter in ("._n0.png", ".DS_Store", "Thumbs.db", "notes.txt"):
        (root / "images/train" / clutter).write_text("clutter")
    result = apis.check(init(root, classes=["a", "b", "c"], void=[255]).config)
    report = result.splits[0]
    assert (report.images, report.skipped, result.problems) == (4, 4, [])
    assert [*report.pixels.values(), report.void_pixels] == [
        (labels == 0).sum(),
        (labels == 1).sum(),
        0,
        (labels == 2).sum(),
    ]
    assert report.warnings == ["'c' never occurs in the train masks, and will not be learned."]


@pytest.mark.parametrize("dataset", ["FolderSegDataset", "BaseSegDataset"])
def test_masks_of_0_and_255_are_refused_with_the_class_that_never_occurs(dataset, root):
    write_splits(root, (0, 1))
    config = edited(init(root, classes=["soil", "weed"]).config, **on_datasets(type=dataset, img_suffix=".png"))
    assert apis.check(config).problems == []
    write_splits(root, (0, 255))
    assert ["'weed' never occurs" in problem for problem in apis.check(config).problems] == [True, True]


def test_check_says_what_a_stock_dataset_would_misread(root):
    labels = write_splits(root)
    config = edited(init(root).config, **on_datasets(type="BaseSegDataset", img_suffix=".png"))
    save_image(np.dstack([labels["n0"]] * 3), root / "masks/train/n0.png")
    save_image(labels["n1"] + np.uint16(256), root / "masks/train/n1.png")
    (root / "images/train/n2.png").rename(root / "images/train/n2.PNG")
    report = apis.check(config).splits[0]
    assert "n1.png holds value 25" in report.problems[0] and "masks with channels" in report.problems[1]
    assert "leaves out" in report.warnings[0] and "n2.PNG" in report.warnings[0]
    with pytest.raises(DataError, match=r"(?s)n1.png holds value 25.*masks with channels"):
        train(config)
    save_image(labels["n0"] + 3, root / "masks/val/n0.png")
    with pytest.raises(DataError, match=r"val/n0.png holds value"):
        Runner.from_cfg(quick_config(config)).test()


class Relabel:
    def __call__(self, results):
        return results | dict(gt_seg_map=results["gt_seg_map"] % 3)


def test_masks_that_a_custom_step_may_relabel_are_not_refused(root):
    write_splits(root)
    cfg = quick_config(edited(init(root).config, **on_datasets(type="BaseSegDataset", img_suffix=".png")))
    write_splits(root, (3, 4, 5))
    settings = cfg.val_dataloader.dataset
    with pytest.raises(DataError, match="check_data=False"):
        check_datasets(cfg, dict(val=DATASETS.build(settings)))
    relabelled = DATASETS.build(dict(settings, pipeline=[*settings.pipeline[:2], Relabel()]))
    assert "Relabel may change their labels" in check_datasets(cfg, dict(val=relabelled))[0]
    cfg.default_hooks.vbll.check_data = False
    assert check_datasets(cfg, dict(val=DATASETS.build(settings))) == []


def test_subclasses_are_recognised_whatever_their_names():
    class ReadTruth(LoadAnnotations):
        pass

    assert is_mask_step(dict(type=ReadTruth)) and is_mask_step(dict(type="LoadDepthAnnotation"))
    assert not is_mask_step(dict(type="Resize"))


def test_joined_datasets_are_checked_as_one_and_each_image_once(root):
    labels = write_splits(root)
    config = init(root).config
    write_pairs(root, "images/blank/{}.png", "masks/blank/{}.png", (0, 0))
    labelled = quick_config(config).train_dataloader.dataset.to_dict()
    blank = labelled | dict(data_prefix=dict(img_path="images/blank", seg_map_path="masks/blank"))
    repeated = dict(type="RepeatDataset", times=3, dataset=dict(type="ConcatDataset", datasets=[blank, labelled]))
    joined = {"train_dataloader.dataset": dict(_delete_=True, type="ConcatDataset", datasets=[repeated, labelled])}
    quick_config(config, **joined).dump(root.parent / "joined.py")
    result = apis.check(root.parent / "joined.py")
    assert [(report.name, report.images, report.warnings) for report in result.splits[:-1]] == [
        ("train", 4, [])
    ] * 2
    assert result.splits[1].pixels["class_1"] == sum((mask == 1).sum() for mask in labels.values())
    head = train(config, **joined).model.decode_head
    assert result.problems == [] and head.dataset_size == 8 * head.effective_pixels
    with pytest.raises(DataError, match="fewer than two classes"):
        check_datasets(quick_config(config), dict(train=DATASETS.build(blank)))


def test_padding_must_be_void_only_where_the_segmentor_uses_seg_pad_val(root):
    write_splits(root)
    cfg = quick_config(init(root).config, **{"model.data_preprocessor.seg_pad_val": 0})
    datasets = dict(train=DATASETS.build(cfg.train_dataloader.dataset))
    assert check_datasets(cfg, datasets) == []
    cfg.model.type = "EncoderDecoder"
    with pytest.raises(DataError, match="seg_pad_val is 0"):
        check_datasets(cfg, datasets)


@pytest.mark.parametrize(
    "setting", ["model.decode_head.ignore_index", "val_evaluator.ignore_index", "model.decode_head.num_classes"]
)
def test_settings_that_disagree_with_the_data_are_refused(setting, root):
    write_splits(root)
    cfg = quick_config(init(root).config, **{setting: 11})
    datasets = {split: DATASETS.build(cfg[f"{split}_dataloader"].dataset) for split in ("train", "val")}
    with pytest.raises(DataError, match=f"{setting} is 11"):
        check_datasets(cfg, datasets)


@pytest.mark.slow
def test_void_in_any_spelling_trains_and_scores_alike(root):
    """The crops are padded, and the classes weighted. The last form is a stock dataset's, where 11 stays 11."""
    write_splits(root, (0, 1, 255))
    config = init(root, crop=64).config
    in_the_head = {
        f"{owner}.ignore_index": 11 for owner in ("model.decode_head", "val_evaluator", "test_evaluator")
    }
    results = []
    for values, options in [
        ((0, 1, 255), {}),
        ((0, 1, 11), on_datasets(void_values=[11])),
        ((1, 2, 0), on_datasets(reduce_zero_label=True, void_values=None)),
        ((0, 1, 11), in_the_head),
    ]:
        write_splits(root, values)
        weights = {"model.decode_head.loss_decode": dict(type="KnowlesMinkaBoundLoss", class_weight=[1.0, 3.0])}
        cfg = quick_config(config, work_dir=str(root.parent / f"work{len(results)}"), **options, **weights)
        cfg.train_dataloader.dataset.pipeline[3].cat_max_ratio = 1
        for split in ("train", "val", "test") if options is in_the_head else ():
            dataset = cfg[f"{split}_dataloader"].dataset
            dataset.update(type="BaseSegDataset", img_suffix=".png")
            dataset.pop("void_values", None)
        runner = Runner.from_cfg(cfg)
        head = runner.train().decode_head
        results.append(
            (
                runner.message_hub.get_scalar("train/loss").current(),
                runner.val()["NLL"],
                head.dataset_size,
            )
        )
    assert np.isfinite(results).all() and results == [pytest.approx(results[0])] * 4


def test_an_image_with_no_labelled_pixel_adds_nothing(root):
    labels = write_splits(root, (0, 1, 255))
    config = init(root, steps=5).config
    for split in ("train", "val"):
        save_image(np.full_like(labels["n3"], 255), root / f"masks/{split}/n3.png")
    runner = train(
        config,
        **{
            "train_dataloader.batch_size": 1,
            "train_dataloader.dataset.indices": 4,
            "model.data_preprocessor.size": (64, 64),
        },
    )
    assert all(parameter.isfinite().all() for parameter in runner.model.parameters())
    without = quick_config(
        config, load_from=str(root.parent / "work/iter_5.pth"), **{"val_dataloader.dataset.indices": 3}
    )
    # Only the checkpoint has the scale of `unknown`.
    saved = {name: value for name, value in Runner.from_cfg(without).val().items() if "unknown." not in name}
    assert runner.val() == pytest.approx(saved)


@pytest.mark.parametrize("turns", [1, 2])
def test_a_rotated_photo_needs_a_setting_that_says_how_its_mask_lies(turns, root):
    labels = write_splits(root)
    exif = Image.Exif()
    exif[274] = {1: 6, 2: 3}[turns]
    Image.fromarray(np.rot90(Image.open(root / "images/val/n0.png"), turns)).save(
        root / "images/val/n0.png", exif=exif
    )
    for orientation, mask in (("upright", labels["n0"]), ("stored", np.rot90(labels["n0"], turns))):
        save_image(mask, root / "masks/val/n0.png")
        result = init(root, mask_orientation=orientation)
        sample = DATASETS.build(quick_config(result.config).val_dataloader.dataset)[0]["data_samples"]
        assert torch.equal(sample.gt_sem_seg.data[0], torch.from_numpy(labels["n0"]).long())
    with pytest.raises(DataError, match=r"val/n0\.png.*--mask-orientation"):
        init(root)
    # After a quarter turn, the size shows that the mask lies upright.
    save_image(labels["n0"] if turns == 1 else labels["n0"] * 0, root / "masks/val/n0.png")
    assert init(root).splits[1].images == 4


@pytest.mark.slow
def test_files_that_passed_are_read_again_only_once_they_change(root, monkeypatch):
    labels = write_splits(root)
    config = init(root).config
    train(config)
    with monkeypatch.context() as patch:
        patch.delattr(scan, "_scan_pair")
        train(config, resume=True)
    save_image(labels["n0"] + 9, root / "masks/val/n0.png")
    with pytest.raises(DataError, match="1 problem"):
        train(config, resume=True)


def test_a_list_of_names_chooses_the_images(root):
    write_splits(root)
    settings = dict(quick_config(init(root).config).val_dataloader.dataset, ann_file="list.txt")
    (root / "list.txt").write_text("n1\r\nn3.png \r\n\r\n", encoding="utf-8-sig")
    assert len(DATASETS.build(settings)) == 2
    (root / "list.txt").write_text("n1\nn9\n")
    with pytest.raises(DataError, match="do not exist: n9"):
        DATASETS.build(settings)
