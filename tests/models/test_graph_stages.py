import pytest
import torch
from graph_helpers import assert_same_as_torch, random_images, uncertain_model
from helpers import VARIANTS

from mmseg_vbll.apis.exporting import graph_stages
from mmseg_vbll.apis.exporting.graph_stages import BandStage, NetworkStage
from mmseg_vbll.functional import analytic


@torch.no_grad()
def in_stages(model, images):
    network = NetworkStage(model)
    coarse = network(images)
    band = BandStage(network)
    parts = (
        [part if index % 3 == 0 else part[row] for index, part in enumerate(coarse)]
        for row in range(len(coarse[1]))
    )
    bands = zip(*(band(images, part) for part in parts), strict=True)
    count, height, width, _ = images.shape
    planes = (torch.cat(rows)[: count * height].view(count, height, width) for rows in bands)
    return dict(zip(band.names, planes, strict=True))


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_stages_give_the_maps_of_predict_by_both_methods(variant, wrapped, monkeypatch):
    model, images, seen = uncertain_model(variant, wrapped, keep_labels=wrapped), random_images(2, 45, 19), []
    fails = analytic._fails
    monkeypatch.setattr(analytic, "_fails", lambda series: seen.append(fails(series)) or seen[-1])
    monkeypatch.setattr(graph_stages, "_BAND_LOGITS", 3000)
    found = in_stages(model, images)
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
    assert_same_as_torch(in_stages(model, images), model, images)
