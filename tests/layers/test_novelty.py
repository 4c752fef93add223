import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from torch.nn.functional import normalize

from mmseg_vbll.layers.novelty import Novelty, _Distance


def correlated(count, width):
    return (torch.randn(count, width) @ torch.randn(width, width) + 3).relu()


@pytest.mark.parametrize("width", [5, 100])
def test_the_distance_is_that_of_scikit_learns_probabilistic_pca(width):
    rows, distance = correlated(3000, width), _Distance(width)
    distance.fit(rows, torch.full((3000,), 1 / 3000))
    model = PCA(min(64, width - 1), svd_solver="full").fit(normalize(rows).double())
    covariance = model.get_covariance()
    covariance += 0.02 * covariance.diagonal().mean() * np.eye(width)
    probes = torch.cat([rows[:50], torch.rand(50, width)])
    offsets = normalize(probes).numpy() - model.mean_
    expected = np.log((offsets @ np.linalg.inv(covariance) * offsets).sum(1))
    np.testing.assert_allclose(distance(probes), expected, atol=5e-3)


def test_training_pixels_set_the_scale_and_faint_strange_features_exceed_it():
    rows, layer, novelty = correlated(2000, 30), torch.nn.Linear(20, 4), Novelty([20, 10])
    rows[:, 3] = 0
    weights = torch.rand(2000)

    def score(values):
        features, level = (part[:, :, None, None] for part in values.split([20, 10], dim=1))
        logits = layer(values[:, :20]).detach()[:, :, None, None]
        return novelty(novelty.of_last_layer(features, logits), [level], False).flatten()

    novelty.fit(rows, layer(rows[:, :20]), weights)
    assert np.average(score(rows), weights=weights) == pytest.approx(0, abs=1e-3)
    assert np.average(score(rows) ** 2, weights=weights) == pytest.approx(1, abs=1e-3)
    assert score(0.01 * torch.rand(200, 30) ** 8).median() > 2
    assert score(torch.zeros(1, 30)).isfinite().all()
