import numpy as np
import pytest
from scipy import stats

from mmseg_vbll.decisions import estimate_shares


def population(rng, count=600):
    truth = rng.beta(4, 4, count)
    predicted = np.clip(0.8 * truth + rng.normal(0, 0.05, count), 0, 1)
    return (np.stack([1 - share, share], 1) for share in (predicted, truth))


def coverage(predicted, truth, areas=None):
    """The share of 100 audits whose interval covers the last class's share, and their mean width."""
    rng, found = np.random.default_rng(0), []
    for audited in (rng.choice(len(truth), 30, replace=False) for _ in range(100)):
        low, high = np.array(estimate_shares(predicted, audited, truth[audited], areas))[2:, -1]
        found.append([low <= np.average(truth[:, -1], weights=areas) <= high, high - low])
    return np.mean(found, 0)


@pytest.mark.parametrize("spread", [0, 0.5], ids=["equal images", "unequal images"])
def test_intervals_cover(spread):
    rng = np.random.default_rng(0)
    covered, width = coverage(*population(rng), rng.lognormal(0, spread, 600))
    assert covered >= 0.95 and width < (0.4 if spread else 0.2)


@pytest.mark.parametrize(
    ("least", "most", "error", "sign"), [(0.001, 0.01, 0.1, 1), (0.001, 0.01, 0.39, 1), (0.4, 0.5, 0.1, -1)]
)
def test_intervals_cover_errors_that_most_audits_miss(least, most, error, sign):
    rng = np.random.default_rng(0)
    truth = (predicted := rng.uniform(least, most, (1000, 1))).copy()
    truth[:70] += sign * rng.uniform(error, 0.4, (70, 1))
    covered, width = coverage(predicted, truth)
    assert covered >= 0.95 and width < 0.16


def test_with_no_error_seen_the_bound_is_clopper_and_pearsons():
    predicted = np.full((10**5, 1), 0.4)
    _, share, low, high = estimate_shares(predicted, range(30), predicted[:30])
    unseen = 0.4 * stats.binomtest(0, 30).proportion_ci().high
    assert [*(share - low), *(high - share)] == pytest.approx([unseen] * 2, rel=0.05)


def test_the_intervals_of_two_classes_mirror_each_other():
    predicted = np.tile([0.95, 0.05], (100, 1))
    _, _, low, high = estimate_shares(predicted, range(30), predicted[:30])
    alone = estimate_shares(predicted[:, 1:], range(30), predicted[:30, 1:])
    assert [1 - high[0], 1 - low[0]] == pytest.approx([low[1], high[1]]) == [*alone.low, *alone.high]


def test_auditing_everything_gives_the_truth():
    (predicted, truth), areas = population(np.random.default_rng(2), 20), np.arange(1, 21)
    for values in estimate_shares(predicted, range(20), truth, areas)[1:]:
        np.testing.assert_allclose(values, np.average(truth, 0, areas))


def test_a_class_that_the_audit_hardly_saw_has_no_interval():
    predicted = np.zeros((100, 1))
    predicted[[0, 50, 60]] = 0.3
    shares = estimate_shares(predicted, range(30), predicted[:30])
    assert shares.share[0] == pytest.approx(0.009) and np.isnan([shares.low, shares.high]).all()
