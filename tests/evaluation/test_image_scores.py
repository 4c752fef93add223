import numpy as np
import pytest

from mmseg_vbll.evaluation.image_scores import largest_region, rankings, region_scores


def scores(doubt, labels=None):
    labels = np.zeros(doubt.shape, int) if labels is None else labels
    return region_scores(dict(confidence=1 - doubt, epistemic=doubt, labels=labels))


def test_region_scores_count_a_patch_and_no_boundary_of_the_same_area():
    lines, patch = np.zeros((2, 100, 100), np.float32)
    lines[10:12], lines[50:52], patch[:20, :20] = 0.5, 0.5, 0.5
    assert scores(lines)["expected_error"] == scores(patch)["expected_error"] == pytest.approx(0.02)
    for name in ("region_doubt", "region_epistemic"):
        assert (scores(lines)[name], scores(patch)[name]) == (0, pytest.approx(0.02))


@pytest.mark.parametrize("side", [10, 60])
def test_class_doubt_does_not_depend_on_an_objects_size(side):
    labels = np.zeros((100, 100), int)
    labels[:side, :side] = 3
    assert scores(np.float32(0.4) * (labels > 0), labels)["class_doubt"] == pytest.approx(0.2)


def test_one_large_mistake_outranks_many_small_ones():
    evidence = np.zeros((10, 10), np.float32)
    evidence[::2, :6:2], evidence[:2, 8:] = 3, 2
    assert largest_region(evidence) == pytest.approx(8 / 100)


def test_a_ranking_averages_the_ranks_of_its_scores():
    rows = [
        dict(expected_error=e, region_epistemic=r, mean_novelty=n)
        for e, r, n in [(1, 9, 0), (3, 8, 90), (2, 1, 5)]
    ]
    assert rankings(rows) == dict(review_rank=[3, 1, 2], label_next_rank=[2, 1, 3])
