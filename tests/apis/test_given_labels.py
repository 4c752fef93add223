"""`predict --labels`."""

import json
import shutil

import numpy as np
import pytest
from helpers import save_image, table_of
from mmengine import Config
from mmengine.runner import Runner
from PIL import Image

from mmseg_vbll.apis import predict
from mmseg_vbll.errors import DataError


def test_the_metrics_are_those_of_a_test_run(trained, data_root, tmp_path):
    result = predict(
        trained.config, trained.checkpoint, data_root / "test", tmp_path, labels=data_root / "testannot"
    )
    cfg = Config.fromfile(trained.config)
    cfg.update(load_from=str(trained.checkpoint), work_dir=str(tmp_path / "work"))
    cfg.default_hooks.uncertainty.test_images = 0
    tested = Runner.from_cfg(cfg).test()
    assert {name: result.metrics[name] for name in tested} == pytest.approx(tested)
    assert np.mean([value for name, value in result.metrics.items() if name.startswith("IoU.")]) == pytest.approx(
        tested["mIoU"], abs=0.01
    )
    assert json.loads((tmp_path / "metrics.json").read_text()) == result.metrics
    assert len(list(tmp_path.glob("plots/*.png"))) == 2

    mask, labels = (
        np.array(Image.open(path / "1.png")) for path in (data_root / "testannot", tmp_path / "labels")
    )
    assert float(table_of(tmp_path)["'1"]["error_rate"]) == pytest.approx(
        (mask != labels)[mask != 11].mean(), 1e-5
    )


def test_a_planted_region_comes_first_among_the_label_mistakes(learned, data_root, tmp_path):
    def ranks(masks):
        predict(
            learned.config, learned.checkpoint, data_root / "train", tmp_path / "out", labels=masks, outputs=[]
        )
        return {name[1:]: int(row["mistake_rank"]) for name, row in table_of(tmp_path / "out").items()}

    masks = shutil.copytree(data_root / "trainannot", tmp_path / "masks")
    before = ranks(masks)
    cleanest = max(before, key=before.get)
    mask = np.array(Image.open(masks / f"{cleanest}.png"))
    mask[8:32, 8:32] = (mask[8:32, 8:32] + 5) % 11
    save_image(mask, masks / f"{cleanest}.png")
    assert ranks(masks)[cleanest] == 1


def test_images_with_unusable_masks_are_all_named_and_the_rest_are_done(trained, data_root, tmp_path):
    images = shutil.copytree(data_root / "train", tmp_path / "in")
    masks = shutil.copytree(data_root / "trainannot", images / "masks")
    (masks / "0.png").unlink()
    save_image(np.zeros((5, 5), np.uint8), masks / "1.png")
    save_image(np.full((48, 64), 26, np.uint8), masks / "2.png")
    save_image(np.full((48, 64), 11, np.uint8), masks / "3.png")
    result = predict(
        trained.config, trained.checkpoint, images, tmp_path / "out", labels=masks, outputs=["review"]
    )
    causes = zip(("no mask", "is 5×5", "value 26"), result.failed.values(), strict=True)
    assert result.images == 3 and all(cause in message for cause, message in causes)
    assert table_of(tmp_path / "out")["'3"]["error_rate"] == ""


def test_a_mask_serves_only_the_image_whose_path_ends_like_its_own(trained, data_root, tmp_path):
    for path in ("in/a/0.png", "in/b/0.png", "masks/a/0.png", "flat/0.png"):
        (tmp_path / path).parent.mkdir(parents=True)
        shutil.copy(data_root / ("test" if path.startswith("in") else "testannot") / "0.png", tmp_path / path)

    def failed(inputs, masks):
        options = dict(labels=tmp_path / masks, outputs=[], overwrite=True)
        return list(
            predict(trained.config, trained.checkpoint, tmp_path / inputs, tmp_path / "out", **options).failed
        )

    assert failed("in", "masks") == [str(tmp_path / "in/b/0.png")]
    shutil.copy(tmp_path / "flat/0.png", tmp_path / "masks")
    shutil.copy(tmp_path / "in/a/0.png", tmp_path / "in")
    assert failed("in", "masks") == [str(tmp_path / "in/b/0.png")]
    (tmp_path / "masks/0.png").unlink()
    (tmp_path / "in/0.png").unlink()
    assert failed("in/a/0.png", "masks") == failed("in/b", "flat") == []
    for inputs, masks in (("in", "flat"), ("in/b", "masks"), ("in", "in")):
        with pytest.raises(DataError, match="is named like an input"):
            failed(inputs, masks)
