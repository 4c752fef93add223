"""The posterior's width: its estimates, and how `train`, `fit` and `predict` carry it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from dinov2_helpers import short_fits
from helpers import NO_VAL, load_model, save_image, tiny_config, tiny_model
from mmengine import Config, ConfigDict
from mmengine.runner import Runner
from mmseg.structures import SegDataSample
from PIL import Image
from scipy.stats import ttest_ind

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.fitting import width
from mmseg_vbll.fitting.forecast import Forecast, LearningCurve
from mmseg_vbll.fitting.held_out import HeldOutSample
from mmseg_vbll.fitting.width import half_the_gap, halves
from mmseg_vbll.functional import Prediction
from mmseg_vbll.models import UncertaintyTTAModel

RAW_TITLE = "Raw posterior (not to scale)"


@pytest.mark.parametrize("count", [2, 3, 8, 21, 64])
def test_halves_are_disjoint_and_keep_neighbours_together(count):
    images, generator = 3 * torch.arange(count), torch.Generator().manual_seed(count)
    for _ in range(5):
        first, second = halves(images, generator)
        assert sorted([*first.tolist(), *second.tolist()]) == images.tolist()
        assert min(len(first), len(second)) >= max(1, count // 3)
        assert int(torch.isin(images, first).int().diff().abs().sum()) < 8


def test_a_gap_counts_as_no_smaller_than_its_standard_error():
    train, noise = 0.1 * torch.randn(30).double(), 0.1 * torch.randn(6).double()
    assert half_the_gap(noise + 1, train) == pytest.approx(float(noise.mean() + 1 - train.mean()) / 2)
    standard_error = float(noise.mean() - 1 - train.mean()) / ttest_ind(noise - 1, train).statistic
    assert half_the_gap(noise - 1, train) == pytest.approx(standard_error / 2)


def test_the_forecast_halves_the_removable_loss_and_takes_names_as_text():
    forecast = Forecast(
        16, LearningCurve(0.5, 0.1), {"$a_{": LearningCurve(1.0, 0.3), "_b": LearningCurve(0.1, 0.5)}
    )
    assert str(forecast) == (
        "Twice the 16 training images should lower the loss (NLL) by about 10%, from 0.500 to 0.450. "
        "For the weakest classes: $a_{ from 1.000 to 0.850; _b from 0.100 to 0.050."
    )
    assert "by about 0%" in str(Forecast(16, LearningCurve(0, 0), {}))
    assert "use `train`" in str(replace(forecast, most_images=31))
    assert forecast.plot().startswith(b"\x89PNG")


@pytest.mark.parametrize("size", [(64, 90), (300, 400)], ids=["every pixel", "feature map"])
def test_only_the_split_moves_through_windows_and_tta(size):
    model = tiny_model(test_cfg=ConfigDict(mode="slide", crop_size=(40, 48), stride=(24, 30)))
    image = 255 * torch.rand(3, 64, 90)

    def predictions():
        metas = dict(ori_shape=size), dict(ori_shape=size, flip=True, flip_direction="horizontal")
        views = dict(inputs=[[image], [image.flip(2)]], data_samples=[[SegDataSample(metainfo=m)] for m in metas])
        single = model.test_step({key: values[0] for key, values in views.items()})[0].clone()
        return single, UncertaintyTTAModel(model).test_step(views)[0]

    raw = predictions()
    model.width.set_state(factor=torch.tensor(3.0))
    for before, after in zip(raw, predictions(), strict=True):
        assert torch.equal(before.seg_logits.data, after.seg_logits.data)
        torch.testing.assert_close(after.total_entropy.data, before.total_entropy.data)
        torch.testing.assert_close(
            after.aleatoric_entropy.data + after.epistemic_entropy.data, after.total_entropy.data
        )
        assert after.epistemic_entropy.data.mean() > 1.2 * before.epistemic_entropy.data.mean()
    model.raw_posterior = True
    assert torch.equal(predictions()[0].epistemic_entropy.data, raw[0].epistemic_entropy.data)


@pytest.mark.parametrize(
    ("measured", "images", "expected"),
    [(0.06, 16, 0.1), (0.17, 16, 0.1), (0.001, 9, 0.0027), (0.4, 10**6, 0.4)],
    ids=["a little low", "a little high", "far lower", "many images"],
)
def test_the_width_is_the_usual_one_unless_the_estimate_rules_that_out(measured, images, expected):
    model, total, labels = tiny_model(), 0.5 + torch.rand(200), torch.zeros(200, dtype=torch.long)
    raw, weights = Prediction(torch.zeros(200, 2), total, 0.999 * total, 0.001 * total), torch.ones(200)
    width._set_width(model, HeldOutSample([], labels, weights, labels, labels.bool()), raw, measured, images)
    assert float(model.with_width(raw, {}).epistemic.sum() / total.sum()) == pytest.approx(expected, rel=0.02)


def test_a_trusted_estimate_makes_the_mean_map_half_the_gap(learned, data_root, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(width, "_ERROR", 0)
    with short_fits():
        assert main(["fit", str(learned.config), str(learned.checkpoint), "--out", str(tmp_path)]) == 0
    assert "Twice the 6 training images should lower the loss" in capsys.readouterr().out
    assert Image.open(tmp_path / "vbll_forecast.png").width > 100
    model, splits = apis.Inferencer(tmp_path / "config.py", tmp_path / "model.pth"), {}
    for split in ("val", "train"):
        masks = np.stack([Image.open(path) for path in sorted((data_root / f"{split}annot").iterdir())])
        maps = model(sorted((data_root / split).iterdir()), probs=True)
        splits[split] = (
            torch.from_numpy(values)
            for values in (masks, *(np.stack([m[k] for m in maps]) for k in ("probs", "epistemic")))
        )
    (val_masks, val_probs, epistemic), (train_masks, train_probs, _) = splits.values()

    def losses(probs, masks, temperature):
        pixels = torch.nn.functional.cross_entropy(
            probs.log() / temperature, masks.long(), reduction="none", ignore_index=11
        )
        return pixels.sum((1, 2)) / (masks != 11).sum((1, 2))

    temperature = min(np.geomspace(0.25, 8, 60), key=lambda t: losses(val_probs, val_masks, t).mean())
    expected = half_the_gap(
        losses(val_probs, val_masks, temperature), losses(train_probs, train_masks, temperature)
    )
    assert float(epistemic[val_masks != 11].mean()) == pytest.approx(expected, rel=0.15)


def test_a_frozen_model_doubts_noisy_labels_less_than_images_that_disagree(tiny_dinov2, tmp_path):
    """Half of red is class 1: at random within each image in one set, and by whole images in the other."""
    rng, shares = np.random.default_rng(0), {}
    for kind in ("within", "between"):
        for index in range(8):
            image = rng.integers(0, 60, (32, 32, 3), np.uint8)
            image[:, :16, 0] = 250
            mask = np.zeros((32, 32), np.uint8)
            mask[:, :16] = rng.integers(2, size=(32, 16)) if kind == "within" else index % 2
            split = "val" if index > 5 else "train"
            save_image(image, tmp_path / f"{kind}/{split}/images/{index}.png")
            save_image(mask, tmp_path / f"{kind}/{split}/masks/{index}.png")
        config = tmp_path / f"{kind}.py"
        apis.init(tmp_path / kind, config, backbone=str(tiny_dinov2.folder), classes=["background=0", "thing=1"])
        with short_fits():
            result = apis.fit(config, None, tmp_path / f"{kind}_model")
        maps = apis.Inferencer(result.config, result.checkpoint)(image)
        shares[kind] = maps["epistemic"].sum() / maps["total"].sum()
    # A checkpoint with no validation split gets its width from the images that it was not fitted on.
    cfg = Config.fromfile(result.config)
    cfg.update(NO_VAL)
    cfg.dump(tmp_path / "no_val.py")
    with short_fits():
        assert apis.fit(tmp_path / "no_val.py", result.checkpoint, tmp_path / "again").forecast.images == 4
    assert shares["within"] < 0.05 and shares["between"] > 3 * shares["within"]


def test_training_stores_a_width_and_a_run_says_whether_it_has_one(trained, data_root, tmp_path, capsys):
    saved, image = torch.load(trained.checkpoint, weights_only=True), data_root / "test/0.png"
    apis.predict(trained.config, trained.checkpoint, image, tmp_path / "set")
    assert "no posterior width" not in capsys.readouterr().err
    assert RAW_TITLE not in (tmp_path / "set/index.html").read_text("utf-8")

    del saved["state_dict"]["width.factor"], saved["state_dict"]["width.format_version"]
    torch.save(saved, earlier := tmp_path / "earlier.pth")
    apis.predict(trained.config, earlier, image, tmp_path / "raw")
    assert "no posterior width" in capsys.readouterr().err
    assert RAW_TITLE in (tmp_path / "raw/index.html").read_text("utf-8")
    assert json.loads((tmp_path / "raw/run.json").read_text())["raw_posterior"]

    cfg = Config.fromfile(trained.config)
    cfg.model.raw_posterior = True
    cfg.dump(tmp_path / "paper.py")
    raw, wide = (dict(np.load(tmp_path / name / "maps/0.npz")) for name in ("raw", "set"))
    np.testing.assert_array_equal(
        apis.Inferencer(tmp_path / "paper.py", trained.checkpoint)(image)["epistemic"], raw["epistemic"]
    )
    np.testing.assert_array_equal(raw["total"], wide["total"])
    assert not np.allclose(raw["epistemic"], wide["epistemic"], rtol=0.1)

    upgraded = apis.fit(trained.config, earlier, tmp_path / "upgraded")
    maps = apis.Inferencer(upgraded.config, upgraded.checkpoint)(image)
    np.testing.assert_array_equal(maps["total"], raw["total"])
    np.testing.assert_allclose(maps["epistemic"], wide["epistemic"], rtol=1e-3)


def test_with_no_validation_images_a_loaded_width_is_not_passed_on(trained, data_root, tmp_path):
    options = NO_VAL | {"load_from": str(trained.checkpoint), "train_cfg.max_iters": 1}
    cfg = tiny_config(data_root, tmp_path / "run", **options)
    cfg.dump(tmp_path / "config.py")
    Runner.from_cfg(cfg).train()
    assert not load_model(trained.config, tmp_path / "run/iter_1.pth", "cpu").has_width
    result = apis.fit(tmp_path / "config.py", trained.checkpoint, tmp_path / "fitted")
    assert result.forecast is None and "epistemic map is raw" in result.warnings[-1]
    assert not load_model(result.config, result.checkpoint, "cpu").has_width


def test_strokes_set_neither_the_width_nor_a_temperature(learned, data_root, tiny_dinov2, tmp_path):
    data = shutil.copytree(data_root, tmp_path / "data")
    for path in (data / "valannot").iterdir():
        strokes = np.full((48, 64), 11, np.uint8)
        strokes[4::24, 4::8] = np.asarray(Image.open(path))[4::24, 4::8]
        save_image(strokes, path)
    cfg = Config.fromfile(learned.config)
    cfg.val_dataloader.dataset.data_root = str(data)
    cfg.dump(tmp_path / "config.py")
    with short_fits():
        result = apis.fit(
            tmp_path / "config.py", learned.checkpoint, tmp_path / "out", second_opinion=tiny_dinov2.folder
        )
    model = load_model(result.config, result.checkpoint, "cpu")
    assert not model.has_width and model.temperature == 1 and "stays raw" in result.warnings[-1]
