import math

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import entr, expit
from tensor_sizes import largest_tensor

from estimator_accuracy import NOISES, errors, make_logits
from mmseg_vbll.functional import (
    InverseGammaNoise,
    LogitDistribution,
    LogNormalNoise,
    MonteCarloEstimator,
    PointNoise,
    Prediction,
    mix_predictions,
    predict,
)

ESTIMATORS = [None, MonteCarloEstimator(32, 8)]


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(
    ("std", "q", "classes"),
    [(0.05, 0.001, 5), (0.5, 0.1, 19), (0.6, 0.001, 2), (1, 0.001, 2), (3, 5, 11), (3, 0.001, 3)],
)
def test_default_estimator_is_close_to_nested_monte_carlo(noise, std, q, classes):
    variation, epistemic = errors(make_logits(noise, std, q, classes, 16), outer_samples=768)
    assert variation <= 0.01
    assert epistemic <= 0.15


def two_class_truth(gap, q, sigma):
    """Total and aleatoric entropy from their definitions, by plain integration. `sigma` is a scipy law."""
    score, weight = np.polynomial.hermite_e.hermegauss(24)
    weight /= weight.sum()
    first, second, from_weights, from_noise = np.meshgrid(score, score, score, score, indexing="ij", sparse=True)
    variance = sum(sigma.isf(stats.norm.sf(values)) for values in (first, second))
    p = expit(gap + np.sqrt(variance * q) * from_weights + np.sqrt(variance) * from_noise) @ weight
    mean, aleatoric = (values @ weight @ weight @ weight for values in (p, entr(p) + entr(1 - p)))
    return entr(mean) + entr(1 - mean), aleatoric


@pytest.mark.parametrize(("estimator", "tolerance"), [(None, 0.15), (MonteCarloEstimator(4096, 128), 0.05)])
@pytest.mark.parametrize("q", [0.001, 1.0])
@pytest.mark.parametrize("kind", ["t", "het"])
def test_estimators_follow_the_definitions(estimator, tolerance, q, kind):
    ones = torch.ones(1, 2)
    noise, sigma = {
        "t": (InverseGammaNoise(2 * ones, 0.3 * ones), stats.invgamma(2, scale=0.3)),
        "het": (LogNormalNoise(-ones, 0.5 * ones), stats.lognorm(0.5**0.5, scale=math.exp(-1))),
    }[kind]
    result = predict(LogitDistribution(torch.tensor([[2.0, 0]]), q * ones, noise), estimator)
    total, aleatoric = two_class_truth(2.0, q, sigma)
    assert result.total.item() == pytest.approx(total, rel=0.01)
    assert result.epistemic.item() == pytest.approx(total - aleatoric, rel=tolerance)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("variance", [0.1, 9.0])
def test_known_logit_noise_is_not_epistemic(estimator, variance):
    mean = torch.randn(20, 5)
    result = predict(LogitDistribution(mean, 0 * mean, PointNoise(torch.full((1, 5), variance))), estimator)
    assert result.epistemic.max() < 1e-6
    assert result.aleatoric.mean() > torch.distributions.Categorical(logits=mean).entropy().mean()


def wild_logits(kind, size):
    """Means, variances and spreads over many orders of magnitude."""

    def magnitudes(low, high, shape=size):
        return 10 ** (low + (high - low) * torch.rand(shape))

    classes = (1, size[1], *[1] * (len(size) - 2))
    noise = {
        "point": PointNoise(magnitudes(-8, 3, classes)),
        "t": InverseGammaNoise(1 + magnitudes(-3, 5, classes), magnitudes(-6, 3, classes)),
        "het": LogNormalNoise(torch.randn(size) * magnitudes(-1, 2.5), magnitudes(-8, 2.5)),
    }[kind]
    return LogitDistribution(torch.randn(size) * magnitudes(-2, 3), magnitudes(-8, 5), noise)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("kind", ["point", "t", "het"])
@pytest.mark.parametrize("classes", [2, 3, 19])
def test_any_logits_give_a_distribution_and_entropies_that_add_up(estimator, kind, classes):
    for _ in range(5):
        result = predict(wild_logits(kind, (2, classes, 9, 11)), estimator)
        assert result.log_probs.isfinite().all()
        torch.testing.assert_close(result.log_probs.exp().sum(1), torch.ones(2, 9, 11))
        torch.testing.assert_close(result.total, result.aleatoric + result.epistemic)
        assert result.epistemic.min() >= 0 and result.aleatoric.min() >= 0
        assert result.total.max() <= math.log(classes) + 1e-5


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("std", [0.3, 2])
def test_a_pixel_depends_on_nothing_but_its_own_logit_differences(estimator, std):
    logits = make_logits("Het, b = 0.1", std, 0.1, 7, 50)
    state = torch.get_rng_state()
    whole = predict(logits, estimator)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(predict(logits, estimator).epistemic, whole.epistemic)

    alone = predict(logits.map(lambda moment: moment[17:18]), estimator)
    torch.testing.assert_close(alone.log_probs, whole.log_probs[17:18], atol=1e-4, rtol=1e-4)
    shifted = predict(LogitDistribution(logits.mean + 9, logits.weight_variance, logits.noise), estimator)
    torch.testing.assert_close(shifted.epistemic, whole.epistemic, atol=1e-6, rtol=0.01)


@pytest.mark.parametrize("noise_variance", [0.1, 2.0])
def test_epistemic_entropy_keeps_its_order_on_very_confident_pixels(noise_variance):
    mean = torch.stack([torch.linspace(5, 28, 24), torch.zeros(24)], dim=1)
    noise = PointNoise(torch.full((1, 2), noise_variance))
    epistemic = predict(LogitDistribution(mean, torch.full_like(mean, 0.05), noise)).epistemic
    assert (epistemic > 0).all() and (epistemic.diff() < 0).all()


def test_monte_carlo_memory_is_flat_in_the_number_of_samples():
    logits = make_logits("Het, b = 1", 1, 0.1, 2, 16)
    few, many = (largest_tensor(predict, logits, MonteCarloEstimator(count, count // 8)) for count in (256, 512))
    assert many == few


def test_mixing_averages_the_aleatoric_part_and_books_disagreement_as_epistemic():
    first, second = (predict(make_logits("VBLL", std, 1, 4, 10)) for std in (0.2, 3))
    mixed = mix_predictions([first, second])
    torch.testing.assert_close(mixed.log_probs.exp(), (first.log_probs.exp() + second.log_probs.exp()) / 2)
    torch.testing.assert_close(mixed.aleatoric, (first.aleatoric + second.aleatoric) / 2)
    assert (mixed.epistemic > (first.epistemic + second.epistemic) / 2).all()
    torch.testing.assert_close(mix_predictions([first, first]).epistemic, first.epistemic)


@pytest.mark.parametrize("share", [0.0, 0.3, torch.linspace(0, 1, 10)])
def test_a_weighted_mixture_weights_the_probabilities_and_the_aleatoric_part(share):
    first, second = (predict(make_logits("VBLL", std, 1, 4, 10)) for std in (0.2, 3))
    mixed = mix_predictions(iter([first, second]), [5 * share, 5 * (1 - share)])
    probs = (share * first.log_probs.exp().T + (1 - share) * second.log_probs.exp().T).T
    torch.testing.assert_close(mixed.log_probs.exp(), probs)
    torch.testing.assert_close(mixed.total, torch.distributions.Categorical(probs).entropy())
    torch.testing.assert_close(mixed.aleatoric, share * first.aleatoric + (1 - share) * second.aleatoric)
    with pytest.raises(ValueError, match="shorter"):
        mix_predictions([first, second], [1.0])


def test_a_weighted_mixture_can_be_exported():
    class Mixture(torch.nn.Module):
        def forward(self, logits, share):
            members = (Prediction(one.log_softmax(1), share + 1, share, share * 0 + 1) for one in logits)
            return mix_predictions(members, [share, 0.5]).epistemic

    inputs = [(torch.randn(2, 1, 3, 4, 5), torch.rand(1, 4, 5)) for _ in range(2)]
    exported = torch.export.export(Mixture(), inputs[0]).module()
    torch.testing.assert_close(exported(*inputs[1]), Mixture()(*inputs[1]))


def test_keeping_labels_changes_the_winner_and_no_entropy():
    mean = 0.3 * torch.randn(500, 4)
    logits = LogitDistribution(mean, torch.rand(500, 4), PointNoise(torch.tensor([[0.1, 0.1, 1.0, 4.0]])))
    free, kept = predict(logits), predict(logits, keep_labels=True)
    assert (free.labels != mean.argmax(1)).sum() > 50
    assert torch.equal(kept.labels, mean.argmax(1))
    torch.testing.assert_close((kept.total, kept.confidence), (free.total, free.confidence))
