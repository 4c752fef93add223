"""`predict --labels`."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import save_image, table_of, tiny_model
from mmengine import Config
from mmengine.runner import Runner
from PIL import Image

from mmseg_vbll.apis import predict
from mmseg_vbll.apis.prediction.given_labels import GivenLabels
from mmseg_vbll.apis.prediction.inputs import find_inputs
from mmseg_vbll.errors import DataError
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.io import decoding
from mmseg_vbll.runs.names import output_names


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
        return {name[1:]: float(row["mistake_rank"] or "inf") for name, row in table_of(tmp_path / "out").items()}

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

    model = LoadedModel.load(trained.config, trained.checkpoint)

    def failed(inputs, masks):
        found = find_inputs([tmp_path / inputs])
        pairs = GivenLabels(tmp_path / masks, output_names(found.images, found.folders), model).pairs
        return [str(image) for image, pair in pairs.items() if not pair.masks]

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


def test_each_file_is_decoded_once(trained, data_root, tmp_path, monkeypatch):
    decode, counts = decoding._decode_with_pillow, Counter()
    monkeypatch.setattr(
        decoding, "_decode_with_pillow", lambda path, on: counts.update([path]) or decode(path, on)
    )
    masks = data_root / "testannot"
    predict(trained.config, trained.checkpoint, data_root / "test", tmp_path, labels=masks, outputs=["review"])
    assert counts == Counter(data_root.glob("test*/*.png")) and len(counts) == 6


def test_masks_that_are_all_unusable_are_refused_before_anything_is_written(trained, data_root, tmp_path):
    for index in range(3):
        save_image(np.full((48, 64), 26, np.uint8), tmp_path / f"masks/{index}.png")
    with pytest.raises(DataError, match=r"3 problems:\n.*value 26"):
        predict(
            trained.config, trained.checkpoint, data_root / "test", tmp_path / "out", labels=tmp_path / "masks"
        )
    assert not (tmp_path / "out").exists()


def test_a_foreground_of_255_is_not_scored_as_void(data_root, tmp_path):
    cfg = Config(dict(model={}, test_pipeline=[dict(type="LoadImageFromFile"), dict(type="PackSegInputs")]))
    model = LoadedModel(tiny_model(None, dict(num_classes=2)), cfg, dict(dataset_meta=dict(classes=["a", "b"])))
    save_image(255 * np.eye(48, 64, dtype=np.uint8), tmp_path / "0.png")
    with pytest.raises(DataError, match="255 is read as void"):
        GivenLabels(tmp_path, {data_root / "test/0.png": "0"}, model).check_usable()
