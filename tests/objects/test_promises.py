"""The promises on objects, over many random audits of made-up runs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from object_helpers import discs

from mmseg_vbll import decisions
from mmseg_vbll.decisions import areas
from mmseg_vbll.objects import promises
from mmseg_vbll.objects.matching import labelled_objects, matches, shares_in_window


def audits(total, count, repeats):
    rng = np.random.default_rng(0)
    return (np.sort(rng.permutation(total)[:count]) for _ in range(repeats))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.sampled_from([0.1, 0.3]))
def test_with_one_object_an_image_acceptance_is_conformal_selection(seed, risk):
    rng = np.random.default_rng(seed)
    scores = rng.random(60).round(1)
    false, audited = rng.random(60) > scores + 0.3, np.arange(60) < 25
    accepted = promises.accept_objects(scores, np.arange(60), false, audited, risk)
    assert np.array_equal(accepted[25:], decisions.accept(scores[:25], false[:25], scores[25:], risk))


@pytest.mark.parametrize("kind", ["independent", "whole images fail", "crowded images fail", "one huge image"])
def test_the_share_of_false_objects_keeps_to_the_risk(kind):
    rng, total = np.random.default_rng(0), 150
    counts = rng.poisson(8, total) + 1
    fails = rng.random(total) < 0.13
    if kind == "crowded images fail":
        fails = np.arange(total) < 3
        counts[fails] = 80
    elif kind == "one huge image":
        fails = np.arange(total) < 1
        counts[fails] = 500
    images = np.repeat(np.arange(total), counts)
    confidence = rng.random(len(images))
    false = rng.random(len(images)) > confidence**0.5 if kind == "independent" else fails[images]
    shares, accepted = [], []
    for sample in audits(total, 40, 400):
        audited = np.isin(np.arange(total), sample)
        taken = promises.accept_objects(confidence, images, false, audited, 0.1)
        shares.append(false[taken].sum() / max(taken.sum(), 1))
        accepted.append(taken.sum())
    assert np.mean(shares) <= 0.1
    assert np.mean(accepted) > (20 if kind == "whole images fail" else 100)


@pytest.mark.parametrize("count", [9, 19, 50])
def test_each_images_intervals_cover_nine_in_ten_even_of_a_biased_model(count):
    rng = np.random.default_rng(0)
    truth = rng.poisson(rng.lognormal(3, 1, 200)).astype(float)
    counts, doubt = rng.binomial(truth.astype(int), 0.7), rng.random(200)
    true_pixels = 100 * truth + rng.integers(100, size=200)
    sums = promises.ImageSums(counts, 90.0 * counts, doubt, 90 * doubt, 500 * doubt, np.full(200, 1e5))
    for intervals, true in ((promises.count_intervals, truth), (promises.area_intervals, true_pixels)):
        covered = []
        for sample in audits(200, count, 400):
            low, high = intervals(sums, sample, true[sample])
            assert np.array_equal(low[sample], true[sample]) and np.array_equal(high[sample], true[sample])
            covered.append(np.delete((low <= true) & (true <= high), sample).mean())
        assert 0.89 <= np.mean(covered) < 0.96
    assert np.isnan(promises.count_intervals(sums, np.arange(8), truth[:8])[:, 8:]).all()


def test_the_total_allows_for_failures_that_the_audit_did_not_see(monkeypatch):
    monkeypatch.setattr(areas, "_DRAWS", 500)
    counts = np.random.default_rng(0).lognormal(3, 0.9, 400).round()
    truth = np.where(counts > np.quantile(counts, 0.96), 2 * counts, counts)
    estimates, lows, highs = np.transpose(
        [promises.total_count(counts, s, truth[s]) for s in audits(400, 40, 200)]
    )
    assert np.mean((lows <= truth.sum()) & (truth.sum() <= highs)) >= 0.95
    assert estimates.mean() == pytest.approx(truth.sum(), rel=0.03)
    assert promises.total_count(counts, np.arange(400), truth) == (truth.sum(),) * 3
    assert np.isnan(promises.total_count(np.zeros(50), np.arange(20), np.zeros(20))[1:]).all()


def test_an_object_is_real_from_an_iou_of_a_half_and_only_once():
    labelled = np.array([[1, 1, 1, 1, 0, 2, 2, 2, 0, 3, 3]])
    predicted = np.array([[1, 1, 2, 2, 0, 3, 0, 0, 0, 7, 7]])
    assert np.transpose(matches(predicted, labelled)).tolist() == [[1, 1], [7, 3]]
    assert np.transpose(matches(labelled, predicted)).tolist() == [[1, 1], [3, 7]]


def test_labelled_objects_come_from_instances_or_else_from_shape():
    instances = discs((30, 60), [(15, 15), (27, 15)], 7)
    instances[0, 50] = 3
    assert labelled_objects(instances > 0, instances, split=False).max() == 2
    assert labelled_objects(instances > 0, None, split=True).max() == 2
    assert labelled_objects(instances > 0, None, split=False).max() == 1


def test_objects_that_windows_cut_add_up_to_one():
    numbers = discs((40, 40), [(20, 20), (20, 6), (6, 32)], 4)
    halves = (np.s_[:20], (False, True)), (np.s_[20:], (True, False))
    assert (
        sum(shares_in_window(numbers[rows, across], a + b).sum() for rows, a in halves for across, b in halves)
        == 3
    )
