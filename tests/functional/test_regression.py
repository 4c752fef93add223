import math

import pytest
import torch
from helpers import VARIANTS, perturb
from scipy import stats
from torch.distributions import MixtureSameFamily, Normal, StudentT

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.functional import (
    InverseGammaNoise,
    LogitDistribution,
    LogNormalNoise,
    PointNoise,
    expected_log_likelihood,
    fit_std_scale,
    predict_regression,
)
from mmseg_vbll.layers import VBLLRegressor

DRAWS = 200_000
MEAN, Q = torch.tensor([[0.5, -1.0]]), torch.tensor([[0.3, 0.8]])
TARGETS = torch.tensor([[1.2, -3.5]])
NOISES = {
    "vbll": PointNoise(torch.tensor([[0.4, 2.0]])),
    "t-vbll": InverseGammaNoise(torch.tensor([[4.0, 9.0]]), torch.tensor([[1.5, 12.0]])),
    "het-vbll": LogNormalNoise(torch.tensor([[-1.0, 0.3]]), torch.tensor([[0.7, 0.2]])),
}


def draw_models(variant):
    """Draws of wᵀφ and Σ, from scipy's distributions."""
    noise, size = NOISES[variant], dict(size=(DRAWS, 2), random_state=0)
    if variant == "vbll":
        return MEAN + Q.sqrt() * torch.randn(DRAWS, 2), noise.variance
    if variant == "t-vbll":
        drawn = stats.invgamma.rvs(noise.shape, scale=noise.scale, **size)
    else:
        drawn = stats.lognorm.rvs(noise.log_variance.sqrt(), scale=noise.log_mean.exp(), **size)
    variance = torch.from_numpy(drawn).float()
    return MEAN + (variance * Q).sqrt() * torch.randn(DRAWS, 2), variance


@pytest.mark.parametrize(
    ("variant", "kind"), list(zip(VARIANTS, (Normal, StudentT, MixtureSameFamily), strict=True))
)
def test_objective_density_and_variances_match_monte_carlo(variant, kind):
    outputs = LogitDistribution(MEAN, Q, NOISES[variant])
    means, variances = draw_models(variant)
    log_densities = Normal(means, variances.sqrt()).log_prob(TARGETS)
    prediction = predict_regression(outputs)

    def close(ours, drawn):
        torch.testing.assert_close(ours[0], drawn, rtol=0.01, atol=0)

    assert type(prediction.distribution) is kind
    close(expected_log_likelihood(outputs, TARGETS), log_densities.sum(1).mean())
    close(prediction.distribution.log_prob(TARGETS).exp(), log_densities.exp().mean(0))
    close(prediction.aleatoric_variance, variances.mean(0))
    close(prediction.epistemic_variance, means.var(0))
    close(prediction.distribution.variance, means.var(0) + variances.mean(0))


def test_the_mixture_holds_far_into_the_tail():
    outputs = LogitDistribution(
        torch.zeros(1, 1), torch.zeros(1, 1), LogNormalNoise(*torch.eye(2)[1].view(2, 1, 1))
    )
    score = torch.linspace(-12, 12, 4001, dtype=torch.float64)
    exact = (
        Normal(0, (score / 2).exp()).log_prob(torch.tensor(20.0)) + (-(score**2) / 2).log_softmax(0)
    ).logsumexp(0)
    found = predict_regression(outputs).distribution.log_prob(torch.tensor([[20.0]]))
    assert found.item() == pytest.approx(exact.item(), abs=0.01)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_scaling_recovers_each_outputs_factor_and_skips_missing_targets(variant):
    outputs = perturb(VBLLRegressor(4, 2, variant))(torch.randn(8, 4, 30, 30))
    plain = predict_regression(outputs)
    factors = torch.tensor([0.5, 3.0])
    errors = factors.view(2, 1, 1) * plain.distribution.stddev * torch.randn_like(plain.mean)
    errors[0, 1] = math.nan
    scale = fit_std_scale(outputs, plain.mean + errors)
    torch.testing.assert_close(scale, factors, rtol=0.03, atol=0)

    scaled, scale = predict_regression(outputs, scale), scale.view(2, 1, 1)
    torch.testing.assert_close(scaled.aleatoric_variance, scale**2 * plain.aleatoric_variance)
    torch.testing.assert_close(scaled.epistemic_variance, scale**2 * plain.epistemic_variance)
    torch.testing.assert_close(
        scaled.distribution.log_prob(plain.mean + scale), plain.distribution.log_prob(plain.mean + 1) - scale.log()
    )


def test_targets_and_scales_that_do_not_fit_are_refused():
    outputs = VBLLRegressor(3, 1)(torch.randn(5, 3))
    for function in (expected_log_likelihood, fit_std_scale):
        with pytest.raises(DataError, match=r"shape \(5,\)"):
            function(outputs, torch.zeros(5))
    with pytest.raises(DataError, match="no target"):
        fit_std_scale(outputs, torch.full((5, 1), math.nan))
    for scale in (0.0, math.inf, torch.ones(2)):
        with pytest.raises(ConfigError, match="std_scale"):
            predict_regression(outputs, scale)
