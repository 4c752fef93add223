import importlib
import math
import sys

import pytest
import torch
from botorch.acquisition import UpperConfidenceBound, qLogNoisyExpectedImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.optim import optimize_acqf
from helpers import VARIANTS
from torch.nn.functional import pad

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.functional import predict_regression
from mmseg_vbll.surrogate import VBLLSurrogate

BOUNDS = torch.tensor([[10.0], [20.0]], dtype=torch.float64)
POINTS = torch.linspace(10, 20, 12, dtype=torch.float64)[:, None]
VALUES = 500 - 3 * (POINTS - 13) ** 2


def fitted(variant="het-vbll", steps=5, **priors):
    model = VBLLSurrogate(BOUNDS, variant, widths=(16,), **priors)
    model.fit(POINTS, VALUES, steps, learning_rate=0.03)
    return model


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_the_covariance_is_that_of_a_gaussian_process_on_the_features(variant):
    model, new = fitted(variant), 10 + 10 * torch.rand(2, 3, 1, dtype=torch.float64)
    seen, asked = (pad(model.hidden((points - 15) / 5), (0, 1), value=1) for points in (POINTS, new[1]))
    prior, unit = model.last.posterior.weights.prior_variance.diag(), VALUES.var(correction=0)
    noise = predict_regression(model.last(asked[:, :-1])).aleatoric_variance
    # Where Σ scales the weights, it is that of unit noise, times Σ.
    inner, outer = (noise[0], 1) if variant == "vbll" else (1, (noise @ noise.T).sqrt())
    cross = asked @ prior @ seen.T
    exact = asked @ prior @ asked.T - cross @ (seen @ prior @ seen.T + inner * torch.eye(12)).inverse() @ cross.T

    def covariance(**options):
        return model.posterior(new, **options).distribution.covariance_matrix[1]

    torch.testing.assert_close(covariance(), unit * outer * exact, rtol=1e-5, atol=0)
    torch.testing.assert_close(covariance(observation_noise=True) - covariance(), unit * noise[:, 0].diag())
    torch.testing.assert_close(covariance(observation_noise=new) - covariance(), new[1, :, 0].diag())
    negated = model.posterior(new, posterior_transform=ScalarizedPosteriorTransform(-torch.ones(1).double()))
    torch.testing.assert_close(negated.mean, -model.posterior(new).mean)


def test_botorch_finds_the_maximum_with_analytic_and_sampled_acquisitions():
    model = fitted("t-vbll", steps=200, prior_scale=100.0)
    assert (model.posterior(POINTS).mean - VALUES).abs().max() < 0.2 * VALUES.std()
    best, _ = optimize_acqf(UpperConfidenceBound(model, 2.0), BOUNDS, q=1, num_restarts=2, raw_samples=16)
    assert best.item() == pytest.approx(13, abs=1)
    pairs = torch.tensor([[[12.8], [13.3]], [[18.0], [19.0]]], dtype=torch.float64)
    near, far = qLogNoisyExpectedImprovement(model, POINTS, cache_root=False)(pairs)
    assert near > far


def test_a_new_model_is_less_sure_between_its_points_than_at_them():
    points, model = torch.rand(20, 4), VBLLSurrogate(torch.tensor([[0.0], [1.0]]).repeat(1, 4), "t-vbll")
    model.fit(points, points.sum(1, keepdim=True), steps=0)
    seen, unseen = (model.posterior(each[:, None]).variance.median() for each in (points, torch.rand(200, 4)))
    assert unseen > 2.5 * seen


def test_a_saved_model_predicts_the_same_and_constant_values_stay_finite():
    model, copy = fitted(), VBLLSurrogate(BOUNDS, widths=(16,))
    copy.load_state_dict(model.state_dict())
    assert torch.equal(copy.posterior(POINTS).variance, model.posterior(POINTS).variance)
    model.fit(POINTS[:1], VALUES[:1], steps=2)
    assert model.posterior(POINTS).variance.isfinite().all()


def test_a_second_fit_gives_what_a_new_model_would():
    torch.manual_seed(0)
    new = fitted()
    torch.manual_seed(0)
    used = VBLLSurrogate(BOUNDS, widths=(16,))
    used.fit(POINTS[:5], -VALUES[:5], 5, learning_rate=0.03)
    used.fit(POINTS, VALUES, 5, learning_rate=0.03)
    torch.testing.assert_close(used.state_dict(), new.state_dict(), rtol=0, atol=0)


def test_wrong_input_is_refused():
    with pytest.raises(ConfigError, match="not a valid box"):
        VBLLSurrogate(BOUNDS.flip(0))
    model = VBLLSurrogate(BOUNDS)
    with pytest.raises(ConfigError, match="no data"):
        model.posterior(POINTS)
    with pytest.raises(DataError, match="n×1 values"):
        model.fit(POINTS, VALUES[:, 0])
    with pytest.raises(DataError, match="NaN"):
        model.fit(POINTS, VALUES * math.nan)
    with pytest.raises(DataError, match="q×1"):
        fitted().posterior(POINTS.repeat(1, 2))
    with pytest.raises(ConfigError, match="output_indices"):
        fitted().posterior(POINTS, output_indices=[1])


def test_without_botorch_the_import_gives_the_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "mmseg_vbll.surrogate")
    monkeypatch.setitem(sys.modules, "botorch.models.model", None)
    with pytest.raises(ImportError, match="Run: pip install botorch"):
        importlib.import_module("mmseg_vbll.surrogate")
