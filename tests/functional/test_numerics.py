import pytest
import torch
from scipy import stats
from torch.distributions import InverseGamma, LogNormal

from mmseg_vbll.functional import InverseGammaNoise, LogNormalNoise
from mmseg_vbll.functional.numerics import bounded_exp, fast_argmax, gamma_quantile, one_minus_exp, quick_exp
from mmseg_vbll.functional.quadrature import SmoothedSigmoid


def test_bounded_exp_is_exp_in_range_and_keeps_a_gradient_beyond():
    usual = torch.linspace(-30, 19.9, 50)
    torch.testing.assert_close(bounded_exp(usual), usual.exp())
    huge = torch.tensor([25.0, 1e4], requires_grad=True)
    values = bounded_exp(huge)
    values.sum().backward()
    assert values.isfinite().all() and values[1] > values[0]
    torch.testing.assert_close(huge.grad, torch.full((2,), 20.0).exp())


@pytest.mark.parametrize("shape", [1.001, 2, 7.5, 100, 1e5])
def test_gamma_quantile_matches_scipy(shape):
    scores = torch.linspace(-7.5, 5.5, 53, dtype=torch.float64)
    expected = torch.from_numpy(stats.gamma.ppf(stats.norm.cdf(scores), shape))
    torch.testing.assert_close(gamma_quantile(torch.tensor(shape).double(), scores), expected, rtol=1e-4, atol=0)


def test_noise_moments_match_torch_distributions():
    first, second = 2.5 + torch.rand(1, 5), 0.1 + torch.rand(1, 5)
    for noise, theirs in [
        (InverseGammaNoise(first, second), InverseGamma(first, second)),
        (LogNormalNoise(first, second), LogNormal(first, second.sqrt())),
    ]:
        torch.testing.assert_close(noise.mean(), theirs.mean)
        torch.testing.assert_close(noise.relative_variance(), theirs.variance / theirs.mean**2)
        inverse = theirs.sample((200_000,)).reciprocal().mean(0)
        torch.testing.assert_close(noise.mean_inverse(), inverse, rtol=0.02, atol=0)


@pytest.mark.parametrize("variance", [0.0, 0.1, 1, 5, 40])
def test_smoothed_sigmoid_matches_integration(variance):
    margin, score = torch.linspace(-20, 20, 161), torch.linspace(-8, 8, 2001)
    expected = torch.sigmoid(margin[:, None] + variance**0.5 * score) @ (-(score**2) / 2).softmax(0)
    assert (SmoothedSigmoid(torch.tensor(variance))(margin)[0] - expected).abs().max() < 0.002


def test_the_quick_forms_agree_with_torch():
    x = 10 ** torch.linspace(-30, 3, 5000)
    torch.testing.assert_close(one_minus_exp(x), -torch.expm1(-x), atol=0, rtol=2e-4)
    torch.testing.assert_close(quick_exp(-x[x < 80]), torch.exp(-x[x < 80]), atol=0, rtol=1e-5)
    for values in (torch.randn(9, 300, 7), torch.randint(3, (50, 5)).float(), 1 + 2e-7 * torch.randn(4, 19, 3, 5)):
        assert torch.equal(fast_argmax(values), values.argmax(1))
