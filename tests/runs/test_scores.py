import numpy as np
import pytest

from mmseg_vbll.runs.image_result import disagreements, region_scores
from mmseg_vbll.runs.score_table import mistake_scores, rankings


def scores(doubt, labels=None):
    labels = np.zeros(doubt.shape, int) if labels is None else labels
    return region_scores(dict(confidence=1 - doubt, epistemic=doubt, labels=labels))


def test_region_scores_count_a_patch_and_no_boundary_of_the_same_area():
    lines, patch = np.zeros((2, 100, 100), np.float32)
    lines[10:12], lines[50:52], patch[:20, :20] = 0.5, 0.5, 0.5
    assert scores(lines)["expected_error"] == scores(patch)["expected_error"] == pytest.approx(0.02)
    assert (scores(lines)["region_epistemic"], scores(patch)["region_epistemic"]) == (0, pytest.approx(0.02))
    labels = np.zeros((100, 100), int)
    labels[11:51] = 1
    assert scores(lines, labels)["interior_doubt"] == 0 < scores(patch, labels)["interior_doubt"]


@pytest.mark.parametrize("side", [10, 60])
def test_class_doubt_does_not_depend_on_an_objects_size(side):
    labels = np.zeros((100, 100), int)
    labels[:side, :side] = 3
    assert scores(np.float32(0.4) * (labels > 0), labels)["class_doubt"] == pytest.approx(0.2)


def test_one_large_mistake_outranks_many_small_ones():
    evidence = np.zeros((10, 10), np.float32)
    evidence[::2, :6:2], evidence[:2, 8:] = 3, 2
    planes = dict(suspect=evidence, truth=np.full((10, 10), 4), labels=np.full((10, 10), 7))
    assert disagreements(planes) == [[4, 7, pytest.approx(2 * np.sqrt(4 / 100))]]


def test_a_rare_disagreement_outranks_a_stronger_one_that_the_model_always_has():
    images = [[[4, 7, 2.0]] for _ in range(20)]
    images[3].append([1, 2, 0.5])
    assert np.argmax(mistake_scores(images)) == 3


def test_a_ranking_averages_the_ranks_of_its_scores():
    rows = [
        dict(expected_error=e, region_epistemic=r, mean_novelty=n)
        for e, r, n in [(1, 9, 0), (3, 8, 90), (2, 1, 5)]
    ]
    assert rankings(rows) == dict(review_rank=[3, 1, 2], label_next_rank=[2, 1, 3])
