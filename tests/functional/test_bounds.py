import pytest
import torch
from torch.distributions import InverseGamma, LogNormal
from torch.nn.functional import cross_entropy, interpolate

from mmseg_vbll.functional import (
    InverseGammaNoise,
    LogitDistribution,
    LogNormalNoise,
    PointNoise,
    jensen_bound,
    knowles_minka_bound,
    marginal_bound,
    semi_monte_carlo_bound,
)

ROWS, CLASSES, DRAWS = 6, 4, 40_000


def random_case(kind, size=(ROWS, CLASSES), scale=1.0):
    """A distribution, and draws of its logit variance that use none of our code."""
    mean, q = 2 * torch.randn(size), scale * torch.rand(size)
    per_class = torch.rand(2, 1, size[1], *[1] * (len(size) - 2))
    if kind == "point":
        noise = PointNoise(scale * (per_class[0] + 0.1))
        return LogitDistribution(mean, q, noise), lambda: (q + noise.variance).expand(DRAWS, *size)
    if kind == "t":
        noise = InverseGammaNoise(2.5 + 5 * per_class[0], scale * (0.5 + 2 * per_class[1]))
        sigma = InverseGamma(noise.shape, noise.scale).expand(size)
    else:
        noise = LogNormalNoise(torch.randn(size) / 2 - 1 + torch.tensor(scale).log(), torch.rand(size))
        sigma = LogNormal(noise.log_mean, noise.log_variance.sqrt())
    return LogitDistribution(mean, q, noise), lambda: sigma.sample((DRAWS,)) * (1 + q)


def log_likelihoods(logits, labels):
    return logits.log_softmax(2)[:, torch.arange(ROWS), labels]


BOUNDS = {
    "jensen": jensen_bound,
    "semi": lambda logits, labels: semi_monte_carlo_bound(logits, labels, 2000),
    "km": lambda logits, labels: knowles_minka_bound(logits, labels, torch.tensor(0.2)),
    "km per class": lambda logits, labels: knowles_minka_bound(logits, labels, torch.randn(CLASSES) / 3),
}
PAIRS = [("point", "jensen"), *((kind, bound) for kind in ("t", "het") for bound in list(BOUNDS)[1:])]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("kind", "bound"), PAIRS)
def test_each_bound_lies_below_its_monte_carlo_value(kind, bound, seed):
    torch.manual_seed(seed)
    logits, variances = random_case(kind)
    labels = torch.randint(CLASSES, (ROWS,))
    draws = log_likelihoods(logits.mean + variances().sqrt() * torch.randn(DRAWS, ROWS, CLASSES), labels)
    gap = draws.mean(0) - BOUNDS[bound](logits, labels)
    assert (gap > -4 * draws.std(0) / DRAWS**0.5).all()
    assert 0 < gap.mean() < 3


@pytest.mark.parametrize("kind", ["t", "het"])
def test_knowles_minka_is_the_expectation_of_equation_39(kind):
    logits, variances = random_case(kind)
    labels, alpha, k = torch.randint(CLASSES, (ROWS,)), torch.rand(CLASSES) / 2, 1 + logits.weight_variance
    variance = variances()
    penalty = ((0.5 - alpha * k / variance) ** 2 * variance).sum(2).mean(0) / 2
    expected = logits.mean[torch.arange(ROWS), labels] - (logits.mean + alpha * k).logsumexp(1) - penalty
    torch.testing.assert_close(knowles_minka_bound(logits, labels, alpha), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("kind", ["t", "het"])
def test_semi_monte_carlo_is_equation_35(kind):
    logits, variances = random_case(kind)
    labels = torch.randint(CLASSES, (ROWS,))
    expected = logits.mean[torch.arange(ROWS), labels] - (logits.mean + variances() / 2).logsumexp(2).mean(0)
    torch.testing.assert_close(semi_monte_carlo_bound(logits, labels, 4000), expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(("kind", "bound"), [pair for pair in PAIRS if pair[1] != "km per class"])
def test_data_term_reaches_cross_entropy_as_the_variances_vanish(kind, bound):
    gaps = []
    for scale in (1e-1, 1e-3, 1e-5):
        torch.manual_seed(0)
        logits, _ = random_case(kind, scale=scale)
        labels = torch.randint(CLASSES, (ROWS,))
        if bound == "km":
            value = knowles_minka_bound(logits, labels, logits.noise.mean().mean(0) / 2)
        else:
            value = BOUNDS[bound](logits, labels)
        gaps.append((value + cross_entropy(logits.mean, labels, reduction="none")).abs().max())
    assert gaps[0] > 20 * gaps[1] > 400 * gaps[2]
    assert gaps[2] < 1e-4


def test_resizing_inside_a_bound_equals_resizing_its_moments():
    logits, _ = random_case("t", (2, CLASSES, 3, 5))
    labels, alpha = torch.randint(CLASSES, (2, 7, 9)), torch.rand(CLASSES)

    def resize(values):
        return interpolate(values, (7, 9), mode="bilinear")

    inside = knowles_minka_bound(logits, labels, alpha, resize)
    torch.testing.assert_close(inside, knowles_minka_bound(logits.map(resize), labels, alpha))


def test_a_bound_refuses_a_noise_model_that_it_does_not_hold_for():
    labels = torch.zeros(ROWS, dtype=torch.long)
    with pytest.raises(ValueError, match="needs a fixed"):
        jensen_bound(random_case("het")[0], labels)
    with pytest.raises(ValueError, match="Use the Jensen"):
        knowles_minka_bound(random_case("point")[0], labels, torch.tensor(0.1))


@pytest.mark.parametrize("kind", ["point", "t", "het"])
def test_the_marginal_bound_has_the_noise_inside_the_log_and_the_weights_outside(kind):
    logits, variances = random_case(kind, scale=2.0)
    labels, variance = torch.randint(CLASSES, (ROWS,)), variances()[:3000]
    noise = variance - logits.weight_variance if kind == "point" else variance / (1 + logits.weight_variance)
    centres = logits.mean + (variance - noise).sqrt() * torch.randn_like(variance)
    draws = torch.distributions.Normal(centres, noise.sqrt()).sample((100,))
    likelihoods = draws.softmax(3)[:, :, torch.arange(ROWS), labels]
    ours = marginal_bound(logits.map(lambda moment: moment.repeat(3000, 1)), labels.repeat(3000), 100)
    torch.testing.assert_close(ours.view(3000, ROWS).mean(0), likelihoods.mean(0).log().mean(0), atol=0.15, rtol=0)
    assert ours.mean() > likelihoods.log().mean() + 0.1


def test_only_the_marginal_bound_widens_the_noise_for_a_wrong_label():
    def pull(bound, label):
        log_noise = torch.zeros(4000, 2, requires_grad=True)
        mean = torch.tensor([3.0, 0.0]).expand(4000, 2)
        logits = LogitDistribution(mean, 0 * mean, LogNormalNoise(log_noise, 0 * mean))
        return torch.autograd.grad(bound(logits, torch.full((4000,), label)).mean(), log_noise)[0].sum()

    assert pull(marginal_bound, 1) > 0 > pull(marginal_bound, 0)
    assert pull(BOUNDS["km"], 1) == pytest.approx(pull(BOUNDS["km"], 0))
