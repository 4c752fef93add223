import numpy as np
import pytest
from scipy import stats

from mmseg_vbll.decisions import draw_audit, is_unfamiliar_run, looks_random, unfamiliar_threshold
from mmseg_vbll.decisions.sampling import average_ranks


def test_every_image_is_as_likely_to_be_drawn_and_none_twice():
    counts = np.bincount(np.concatenate([draw_audit(20, 5, seed, [3]) for seed in range(1900)]))
    assert counts[3] == 0 and np.abs(np.delete(counts, 3) - 500).max() < 80
    assert len({*draw_audit(20, 19, 0, [3])}) == 19


def test_ranks_are_scipys():
    values = [*np.random.default_rng(0).integers(0, 9, 50), -np.inf, -np.inf, np.inf]
    assert np.array_equal(average_ranks(values), stats.rankdata(values))


def test_random_samples_seldom_look_otherwise():
    values = np.random.default_rng(0).random(300)
    assert np.mean([looks_random(values, draw_audit(300, 30, seed)) for seed in range(150)]) > 0.96
    assert not looks_random(values, np.argsort(values)[:150:5])


@pytest.mark.parametrize(("held_out", "source"), [(5, stats.norm), (30, stats.norm), (150, stats.expon)])
def test_nine_thresholds_of_ten_flag_at_most_a_twentieth_of_familiar_images(held_out, source):
    thresholds = [unfamiliar_threshold(scores) for scores in source.rvs(size=(300, held_out), random_state=1)]
    assert 0.86 < (source.sf(thresholds) <= 0.05).mean() < 0.98


def test_a_run_is_unfamiliar_only_if_its_shift_is_large():
    rng = np.random.default_rng(2)
    held_out, run = rng.normal(size=2000), rng.normal(size=5000)
    assert [is_unfamiliar_run(run + shift, held_out) for shift in (-2, 0, 0.3, 1)] == [False] * 3 + [True]
