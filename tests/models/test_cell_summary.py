"""A large image's estimator runs on the feature map. The result must stay that of running it on every pixel."""

import pytest
import torch
from helpers import MAPS, VARIANTS, tiny_model
from mmengine import ConfigDict
from mmseg.structures import SegDataSample
from torch.nn.functional import interpolate

from mmseg_vbll.functional import (
    AnalyticEstimator,
    InverseGammaNoise,
    LogitDistribution,
    LogNormalNoise,
    MonteCarloEstimator,
    predict,
)
from mmseg_vbll.functional.cell_summary import CellSummary, summarise
from mmseg_vbll.models.scorers import MaxLogitScorer


def enlarged(values, factor=4):
    return interpolate(values, scale_factor=factor, mode="bilinear")


def scene(classes, contrast, noise, seed=0):
    """Smooth logits on 12×12 cells, with sharp boundaries at a high contrast."""
    generator = torch.Generator().manual_seed(seed)
    mean, q, log_noise = (enlarged(torch.randn(1, classes, 4, 4, generator=generator), 3) for _ in range(3))
    log_normal = LogNormalNoise(0.3 * log_noise + torch.tensor(noise).log(), torch.full_like(q, 0.02))
    return LogitDistribution(contrast * mean, 0.2 * (0.3 * q).exp(), log_normal)


def by_cells(logits, factor=4, **options):
    summary = summarise(logits, AnalyticEstimator())
    return summary.with_moments([enlarged(moment, factor) for moment in summary.moments()]).predict(**options)


def distance(one, other):
    """The mean total variation, and the relative L1 error of the epistemic entropy."""
    variation = (one.log_probs.exp() - other.log_probs.exp()).abs().sum(1).mean() / 2
    return float(variation), float((one.epistemic - other.epistemic).abs().sum() / other.epistemic.sum())


@pytest.mark.parametrize("noise", [0.01, 0.3, 4.0])
@pytest.mark.parametrize("contrast", [0.0, 3.0, 200.0])
def test_at_the_cells_it_is_the_estimator(noise, contrast):
    logits = scene(5, contrast, noise)
    ours, exact = by_cells(logits, factor=1), predict(logits)
    torch.testing.assert_close(ours.log_probs.exp(), exact.log_probs.exp(), atol=1e-4, rtol=0)
    for name in ("total", "aleatoric", "epistemic", "confidence"):
        torch.testing.assert_close(getattr(ours, name), getattr(exact, name), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize(("noise", "contrast"), [(0.01, 3.0), (0.01, 15.0), (1.0, 8.0), (4.0, 8.0)])
def test_between_the_cells_it_is_close_to_monte_carlo(classes, noise, contrast):
    logits = scene(classes, contrast, noise).map(lambda moment: moment[..., 3:8, 3:8])
    reference = predict(logits.map(enlarged), MonteCarloEstimator(256, 48))
    variation, epistemic = distance(by_cells(logits), reference)
    assert variation < (0.01 if noise > 0.5 else 1e-4) and epistemic < (0.15 if noise > 1 else 0.1)


def test_heavy_tails_and_a_variance_of_the_noise_that_dominates():
    usual = scene(7, 8.0, 0.3)
    tails = InverseGammaNoise(torch.full((1, 7, 1, 1), 2.0), torch.full((1, 7, 1, 1), 0.5))
    unsure = LogNormalNoise(usual.noise.log_mean, usual.noise.log_variance * 5)
    for scale, noise in ((1, tails), (0.001, unsure)):
        logits = LogitDistribution(usual.mean, scale * usual.weight_variance, noise)
        variation, epistemic = distance(by_cells(logits), predict(logits.map(enlarged)))
        assert variation < 0.005 and epistemic < 0.1


def test_a_boundary_between_two_sure_cells_is_unsure():
    mean = torch.tensor([[[[20.0, -20.0]], [[-20.0, 20.0]]]])
    logits = LogitDistribution(mean, torch.ones_like(mean), LogNormalNoise(0 * mean - 4, 0 * mean + 0.01))
    ours, exact = by_cells(logits, factor=25), predict(logits.map(lambda moment: enlarged(moment, 25)))
    assert ours.total.max() > 0.4 and ours.total[0, 0, 0] < 1e-9
    variation, epistemic = distance(ours, exact)
    assert variation < 1e-5 and epistemic < 0.02


def test_kept_labels_are_those_of_the_mean():
    logits = scene(5, 0.5, 4.0)
    plain = enlarged(logits.mean).argmax(1)
    assert not torch.equal(by_cells(logits).labels, plain)
    assert torch.equal(by_cells(logits, keep_labels=True).labels, plain)


def predicted(model, size, monkeypatch):
    """The sample, and whether its cells were summarised."""
    calls, own = [], CellSummary.moments
    monkeypatch.setattr(CellSummary, "moments", lambda summary: calls.append(1) or own(summary))
    image = torch.randn(1, 3, 64, 90, generator=torch.Generator().manual_seed(0))
    meta = dict(img_shape=(64, 90), ori_shape=size, flip=True, flip_direction="horizontal")
    device = model.decode_head.conv_seg.weight.device
    return model.predict(image.to(device), [SegDataSample(metainfo=meta)])[0].cpu(), bool(calls)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_model_gives_a_large_image_what_every_pixel_gives(variant, device, monkeypatch):
    model = tiny_model(variant, test_cfg=ConfigDict(mode="slide", crop_size=(40, 48), stride=(24, 30))).to(device)
    ours, summarised = predicted(model, (220, 310), monkeypatch)
    model.every_pixel = True
    exact, also = predicted(model, (220, 310), monkeypatch)
    assert summarised and not also
    assert torch.equal(ours.pred_sem_seg.data[0], ours.seg_logits.data.argmax(0))
    assert (ours.pred_sem_seg.data == exact.pred_sem_seg.data).float().mean() > 0.995
    for name in MAPS:
        error = (ours.get(name).data - exact.get(name).data).abs().sum() / exact.get(name).data.sum()
        assert error < (0.05 if "epistemic" in name else 0.005), name


def test_small_images_other_estimators_and_scorers_of_variances_take_every_pixel(monkeypatch):
    assert not predicted(tiny_model("vbll"), (200, 300), monkeypatch)[1]
    sampling = tiny_model("vbll", estimator=dict(type="MonteCarloEstimator", outer_samples=2, inner_samples=2))
    assert not predicted(sampling, (220, 310), monkeypatch)[1]
    scored = tiny_model("vbll", scorers=[dict(type="MaxLogitScorer")])
    assert predicted(scored, (220, 310), monkeypatch)[1]
    monkeypatch.setattr(MaxLogitScorer, "mean_only", False)
    assert not predicted(scored, (220, 310), monkeypatch)[1]
