import numpy as np
import pytest
from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
from cityscapesscripts.helpers.labels import labels as LABELS
from cityscapesscripts.helpers.labels import trainId2label
from helpers import NARROW, REPO, VARIANTS, blocky_pair, save_image
from mmengine import Config
from mmengine.runner import Runner
from PIL import Image

from mmseg_vbll.datasets import CamVidDataset, CityscapesLabelIdsDataset
from mmseg_vbll.errors import DataError

LOAD = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
REAL_CAMVID = REPO.parent / "shared/data/camvid"


@pytest.fixture(scope="module")
def cityscapes(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("cityscapes"), np.random.default_rng(0)
    for split, city in [("train", "aachen"), ("val", "lindau"), ("val", "munster")]:
        for frame in range(2):
            image, mask = blocky_pair(rng, range(34), (64, 128))
            stem = f"{split}/{city}/{city}_{frame:06}_000019"
            save_image(image, root / f"leftImg8bit/{stem}_leftImg8bit.png")
            save_image(mask, root / f"gtFine/{stem}_gtFine_labelIds.png")
            save_image(image, root / f"gtFine/{stem}_gtFine_color.png")
    return root


def camvid(root, split="val", **settings):
    prefix = dict(img_path=split, seg_map_path=f"{split}annot")
    return CamVidDataset(data_root=str(root), data_prefix=prefix, pipeline=LOAD, **settings)


def test_label_ids_become_the_official_train_ids(cityscapes):
    prefix = dict(img_path="leftImg8bit/val", seg_map_path="gtFine/val")
    dataset = CityscapesLabelIdsDataset(data_root=str(cityscapes), data_prefix=prefix, pipeline=LOAD)
    train_ids = np.array([label.trainId for label in LABELS if label.id >= 0])
    assert len(dataset) == 4
    for sample in (dataset[index] for index in range(4)):
        assert np.array_equal(sample["gt_seg_map"], train_ids[np.array(Image.open(sample["seg_map_path"]))])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_cityscapes_configs_train_and_score_as_the_official_script_does(variant, cityscapes, tmp_path):
    cfg = Config.fromfile(REPO / f"configs/segformer/segformer_mit-b0-{variant}_8xb1-160k_cityscapes-1024x1024.py")
    cfg.merge_from_dict(NARROW)
    cfg.merge_from_dict(
        {
            "work_dir": str(tmp_path),
            "randomness.seed": 0,
            "model.backbone.init_cfg": None,
            "model.data_preprocessor.size": (64, 64),
            "model.test_cfg": dict(crop_size=(64, 64), stride=(48, 48)),
            "train_cfg.max_iters": 12,
            "param_scheduler": None,
            "optim_wrapper.optimizer.lr": 3e-3,
            "default_hooks.uncertainty": dict(out_dir=str(tmp_path), val_images=0),
        }
    )
    cfg.train_dataloader.dataset.pipeline[2].scale = (128, 64)
    cfg.train_dataloader.dataset.pipeline[3].crop_size = (64, 64)
    for split in ("train", "val", "test"):
        loader = cfg[f"{split}_dataloader"]
        loader.merge(dict(num_workers=0, persistent_workers=False, dataset=dict(data_root=str(cityscapes))))
        if split != "train":
            loader.dataset.pipeline[1].scale = (128, 64)
    runner = Runner.from_cfg(cfg)
    runner.train()
    ours = runner.test()["mIoU"]

    label_ids = np.array([trainId2label[index].id for index in range(19)], dtype=np.uint8)
    truths, predictions = sorted(cityscapes.glob("gtFine/val/*/*_labelIds.png")), []
    for truth in truths:
        name = f"{truth.parent.name}/{truth.name.replace('gtFine_labelIds', 'leftImg8bit')}"
        predictions.append(tmp_path / "submission" / name)
        save_image(label_ids[np.array(Image.open(tmp_path / "test/labels" / name))], predictions[-1])
    official.args.quiet, official.args.evalInstLevelScore = True, False
    official.args.exportFile = str(tmp_path / "official.json")
    with pytest.MonkeyPatch.context() as patch:
        # The script still calls a function that NumPy 2.4 removed.
        patch.setattr(np, "in1d", lambda *args, **kwargs: np.isin(*args, **kwargs).ravel(), raising=False)
        result = official.evaluateImgLists(list(map(str, predictions)), list(map(str, truths)), official.args)
    assert ours > 1
    assert ours == pytest.approx(100 * result["averageScoreClasses"], abs=0.006)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_camvid_reads_either_format_and_ignores_void(tmp_path, suffix):
    mask = np.arange(12, dtype=np.uint8).reshape(3, 4)
    save_image(np.zeros((3, 4, 3), np.uint8), tmp_path / f"val/a{suffix}")
    save_image(mask, tmp_path / "valannot/a.png")
    assert camvid(tmp_path)[0]["gt_seg_map"].ravel().tolist() == [*range(11), 255]
    some = camvid(tmp_path, metainfo=dict(classes=("sky", "road")))
    assert some[0]["gt_seg_map"].ravel().tolist() == [0, 255, 255, 1, *[255] * 8]


def test_missing_data_is_named(tmp_path):
    with pytest.raises(DataError, match=r"val does not exist.*data_root"):
        camvid(tmp_path)
    (tmp_path / "val").mkdir()
    with pytest.raises(DataError, match="holds no images"):
        camvid(tmp_path)


@pytest.mark.skipif(not REAL_CAMVID.is_dir(), reason=f"CamVid is not in {REAL_CAMVID}")
def test_real_camvid():
    assert [len(camvid(REAL_CAMVID, split)) for split in ("train", "val", "test")] == [367, 101, 233]
    assert set(np.unique(camvid(REAL_CAMVID)[0]["gt_seg_map"])) == {*range(11), 255}
