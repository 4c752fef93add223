import numpy as np
import pytest
from scipy import stats

from mmseg_vbll.decisions import estimate_shares


def population(rng, count=600):
    truth = rng.beta(4, 4, count)
    predicted = np.clip(0.8 * truth + rng.normal(0, 0.05, count), 0, 1)
    return (np.stack([1 - share, share], 1) for share in (predicted, truth))


@pytest.mark.parametrize("spread", [0, 0.5], ids=["equal images", "unequal images"])
def test_intervals_cover_and_are_narrower_than_the_audits_own(spread):
    rng = np.random.default_rng(0)
    (predicted, truth), areas, covered, ratios = population(rng), rng.lognormal(0, spread, 600), [], []
    for _ in range(600):
        audited = rng.choice(600, 30, replace=False)
        shares = estimate_shares(predicted, audited, truth[audited], areas)
        covered.append(shares.low[1] <= np.average(truth[:, 1], weights=areas) <= shares.high[1])
        ratios.append((shares.high - shares.low)[1] / (2 * 2.045 * stats.sem(truth[audited, 1])))
    assert 0.93 < np.mean(covered) < 0.98 and np.mean(ratios) < 0.5


def test_a_large_audit_gives_the_least_squares_estimate():
    predicted, truth = population(np.random.default_rng(1))
    line = stats.linregress(predicted[:300, 1], truth[:300, 1])
    share = estimate_shares(predicted, range(300), truth[:300]).share[1]
    assert share == pytest.approx(line.intercept + line.slope * predicted[:, 1].mean(), abs=1e-4)


def test_auditing_everything_gives_the_truth():
    (predicted, truth), areas = population(np.random.default_rng(2), 20), np.arange(1, 21)
    for values in estimate_shares(predicted, range(20), truth, areas)[1:]:
        np.testing.assert_allclose(values, np.average(truth, 0, areas))


def test_a_class_that_the_audit_hardly_saw_has_no_interval():
    predicted = np.zeros((100, 1))
    predicted[[0, 50, 60]] = 0.3
    shares = estimate_shares(predicted, range(30), predicted[:30])
    assert shares.share[0] == pytest.approx(0.009) and np.isnan([shares.low, shares.high]).all()
