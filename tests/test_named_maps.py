"""A scorer that is defined here, and that the package has never heard of, reaches every output."""

import json

import matplotlib
import numpy as np
import pytest
import torch
from helpers import CHROMIUM, labelled_samples, predicted, table_of, tiny_model
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.metrics import roc_auc_score

from mmseg_vbll.apis import Inferencer, predict
from mmseg_vbll.cli import main
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.maps import MAPS, MapSpec
from mmseg_vbll.models import UncertaintyTTAModel
from mmseg_vbll.models.scorers import Scorer


@pytest.fixture(scope="module", autouse=True)
def _toy_scorer():
    """`toy` is the first class's mean logit less 100: negative, with no fixed limits, and low where uncertain."""

    @MODELS.register_module()
    class ToyScorer(Scorer):
        maps = (MapSpec("toy", "Toy map", "toys", "spring", low_is_uncertain=True),)

        def score_features(self, head, features, logits):
            return dict(toy=logits.mean[:, 0] - 100)

    yield
    del MAPS["toy"], MODELS.module_dict["ToyScorer"]


def toy_model(**settings):
    model = tiny_model(**settings)
    model.add_maps(["toy", "max_logit"])
    return model


@torch.no_grad()
def stock_logits(model, images):
    """The mean logits, through mmseg's own windows and resizing."""
    shape = images.shape[2:]
    return model.inference(images, [dict(ori_shape=shape, img_shape=shape)])[0]


def test_sliding_windows():
    model = toy_model(test_cfg=dict(mode="slide", crop_size=(32, 48), stride=(20, 30)))
    images = torch.randn(1, 3, 50, 90)
    (sample,), logits = model.predict(images), stock_logits(model, images)
    assert logits[0].std() > 0.01
    torch.testing.assert_close(sample.toy.data[0], logits[0] - 100, atol=1e-4, rtol=0)
    torch.testing.assert_close(sample.max_logit.data[0], logits.amax(0), atol=1e-4, rtol=0)


def test_tta_averages_the_views_once_they_are_flipped_back():
    model, images = toy_model(), torch.randn(1, 3, 32, 48)
    flipped = SegDataSample(metainfo=dict(flip=True, flip_direction="horizontal"))
    views = [*model.predict(images, labelled_samples(images[:, 0])), *model.predict(images.flip(3), [flipped])]
    (merged,) = UncertaintyTTAModel(model).merge_preds([views])
    expected = (stock_logits(model, images)[0] + stock_logits(model, images.flip(3))[0].flip(1)) / 2 - 100
    torch.testing.assert_close(merged.toy.data[0], expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def run(_toy_scorer, trained, data_root, tmp_path_factory):
    """The run's folder, and the map that its one image should have."""
    out, image = tmp_path_factory.mktemp("toy"), data_root / "test/0.png"
    # A wide spread, since the metric's bins near -100 are 0.125 wide.
    saved = torch.load(trained.checkpoint, weights_only=True)
    saved["state_dict"]["decode_head.conv_seg.weight"][0] *= 3000
    torch.save(saved, out / "model.pth")
    arguments = [trained.config, out / "model.pth", image, "--out", out, "--labels", data_root / "testannot"]
    assert main(["predict", *map(str, arguments), "--maps", "toy,max_logit"]) == 0
    loaded = Inferencer(trained.config, out / "model.pth")._model
    inputs, plan = loaded.prepare(loaded.open_image(image))
    return out, stock_logits(loaded.model, plan.window(inputs, 0, 0))[0].double().numpy() - 100


def test_the_files_and_the_table(run):
    out, expected = run
    np.testing.assert_allclose(np.load(out / "maps/0.npz")["toy"], expected, atol=1e-3)
    assert float(table_of(out)["'0"]["mean_toy"]) == pytest.approx(expected.mean(), abs=1e-2)
    limits = json.loads((out / "run.json").read_text())["limits"]
    assert [limits["toy.bottom"], limits["toy"]] == pytest.approx(
        np.quantile(expected, (0.001, 0.999)), abs=np.ptp(expected) / 20
    )


def test_the_metric(run, data_root):
    out, expected = run
    mask, labels = (
        np.asarray(Image.open(folder / "0.png")) for folder in (data_root / "testannot", out / "labels")
    )
    auroc = roc_auc_score((mask != labels)[mask != 11], -expected[mask != 11])
    assert abs(auroc - 0.5) > 0.02
    assert json.loads((out / "metrics.json").read_text())["toy.error_AUROC"] == pytest.approx(auroc, abs=5e-3)


def test_the_panel(run):
    out, expected = run
    limits = json.loads((out / "run.json").read_text())["limits"]
    panel = np.asarray(Image.open(out / "panels/0.png").convert("RGB")).astype(int)
    # The last tile. In `spring`, red is 255, green rises with the value, and blue falls.
    tile = panel[: -round(0.75 * 150), -round(2.54 * 150) :]
    green = tile[(tile[..., 0] == 255) & (abs(tile[..., 1] + tile[..., 2] - 255) <= 2), 1]
    shares = matplotlib.colors.Normalize(limits["toy.bottom"], limits["toy"], clip=True)(expected)
    assert len(green) > 80_000
    assert np.quantile(green / 255, (0.1, 0.5, 0.9)) == pytest.approx(
        np.quantile(shares, (0.1, 0.5, 0.9)), abs=0.03
    )


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
def test_the_page(run):
    out, expected = run
    limits = json.loads((out / "run.json").read_text())["limits"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(viewport=dict(width=1300, height=720))
        page.goto((out / "index.html").as_uri())
        page.click(".card")
        page.wait_for_selector("#viewer[aria-busy=false]")
        # The twelfth of thirteen layers has no digit.
        for key in "0]]":
            page.keyboard.press(key)
        assert page.inner_text("#layers [aria-pressed=true]") == "Toy map" and "toys" in page.inner_text("#legend")
        page.mouse.move(15 * 50 + 7, 15 * 10 + 7)
        shown = dict(line.split("\t") for line in page.inner_text("#values").splitlines() if line)
        assert float(shown["Toy map"]) == pytest.approx(expected[10, 50], abs=0.5 + np.ptp(expected) / 200)
        page.fill("#threshold", "100")
        title, rejected = page.locator("#rejected td").all_text_contents()[:2]
    share = (expected < (limits["toy.bottom"] + limits["toy"]) / 2).mean()
    assert "below" in title and float(rejected.split("%")[0]) == pytest.approx(100 * share, abs=1.5)


def test_a_plain_model_gives_its_largest_logit_and_refuses_other_maps(trained_stock, trained, data_root, tmp_path):
    image = data_root / "test/0.png"
    model = Inferencer(trained_stock.config, trained_stock.checkpoint, maps=["max_logit"])
    loaded = model._model
    logits = predicted(loaded, image).tensors["logits"]
    np.testing.assert_array_equal(model(image)["max_logit"], logits.amax(0))
    for files, name in ((trained_stock, "toy"), (trained, "nothing")):
        with pytest.raises(ConfigError, match=f"{name}.* Choose from .*max_logit"):
            predict(files.config, files.checkpoint, image, tmp_path, maps=[name])


def test_a_run_is_not_continued_after_its_scorer_is_edited(trained, data_root, tmp_path, monkeypatch):
    arguments = trained.config, trained.checkpoint, data_root / "test/0.png", tmp_path
    assert [predict(*arguments, maps=["toy"], outputs=["maps"]).reused for _ in range(2)] == [0, 1]
    monkeypatch.setattr("inspect.getsource", lambda module: "edited")
    with pytest.raises(DataError, match="other settings"):
        predict(*arguments, maps=["toy"], outputs=["maps"])
