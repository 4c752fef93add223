import pytest
import torch
from graph_helpers import assert_same_as_samples, assert_same_as_torch, loaded, random_images, uncertain_model
from helpers import VARIANTS, predicted, save_image
from mmseg.structures import SegDataSample

from mmseg_vbll.apis.exporting import graph_input
from mmseg_vbll.apis.exporting.graph_stages import BandStage, NetworkStage
from mmseg_vbll.functional import analytic
from mmseg_vbll.inference import tiling


@torch.no_grad()
def in_stages(model, images):
    prepare, network = graph_input.InputStage(model), NetworkStage(model.model)
    rows, windows, layout = prepare(images)
    coarse = [torch.stack([network(window) for window in windows]), layout]
    band = BandStage(model, [network], prepare.resizes)
    bands = zip(*(band(images, own, coarse) for own in rows), strict=True)
    count, height, width, _ = images.shape
    planes = (torch.cat(rows)[: count * height].view(count, height, width) for rows in bands)
    return dict(zip(band.names, planes, strict=True))


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_stages_give_the_maps_of_predict_by_both_methods(variant, wrapped, monkeypatch):
    model, images, seen = uncertain_model(variant, wrapped, keep_labels=wrapped), random_images(2, 45, 19), []
    fails = analytic._fails
    monkeypatch.setattr(analytic, "_fails", lambda series: seen.append(fails(series)) or seen[-1])
    monkeypatch.setattr(graph_input, "_BAND_LOGITS", 3000)
    found = in_stages(loaded(model), images)
    assert len(seen) == 3
    assert 0.02 < torch.cat(seen, dim=1).float().mean() < 0.98
    assert_same_as_torch(found, model, images)


@pytest.mark.parametrize(
    "preprocessor",
    [
        dict(bgr_to_rgb=False),
        dict(mean=None, std=None),
        dict(test_cfg=dict(size_divisor=24), pad_val=1),
        dict(test_cfg=dict(size=(20, 64)), pad_val=1),
    ],
)
def test_the_stages_prepare_an_image_as_the_preprocessor_does(preprocessor):
    model, images = uncertain_model("vbll", preprocessor=preprocessor), random_images(1, 15, 50)
    assert_same_as_torch(in_stages(loaded(model), images), model, images)


SLIDE = dict(mode="slide", crop_size=(32, 40), stride=(12, 30))


@pytest.mark.parametrize(
    ("steps", "test_cfg", "options"),
    [
        ([], SLIDE, {}),
        ([dict(type="Resize", scale=(100, 70), keep_ratio=True)], SLIDE | dict(blend=True), {}),
        (
            [dict(type="Resize", scale=(40, 50)), dict(type="Pad", size_divisor=32, pad_val=9)],
            None,
            dict(scale=1.3),
        ),
        ([dict(type="Resize", scale_factor=0.5), dict(type="ResizeToMultiple", size_divisor=16)], None, {}),
        ([dict(type="RGB2Gray")], None, dict(scale=0.3)),
        ([], None, dict(whole_image=False)),
    ],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_stages_resize_and_slide_as_predict_does(steps, test_cfg, options, wrapped, monkeypatch, tmp_path):
    if "whole_image" in options:
        monkeypatch.setattr(tiling, "_WHOLE_PIXELS", 3000)
        monkeypatch.setattr(tiling, "_LEAST_WINDOW", 32)
    network = uncertain_model("vbll", wrapped, dict(size=(8, 8)), test_cfg=test_cfg)
    model, images, samples = loaded(network, *steps, **options), random_images(2, 58, 75), []
    for image in images.numpy():
        save_image(image, tmp_path / "a.png")
        samples.append(predicted(model, tmp_path / "a.png").to_sample(SegDataSample()))
    assert_same_as_samples(in_stages(model, images), samples)
