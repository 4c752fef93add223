import numpy as np
import pytest
from sklearn.metrics import f1_score

from mmseg_vbll.decisions import background_of, dice, expected_dice


def test_dice_is_the_mean_f1_of_the_classes_that_occur():
    labels, truth = np.random.default_rng(0).integers(0, 4, (2, 30, 30))
    truth[:5], known = 255, np.s_[5:]
    for background, counted in ((None, [0, 1, 2, 3]), (0, [1, 2, 3])):
        expected = f1_score(truth[known].ravel(), labels[known].ravel(), labels=counted, average="macro")
        assert dice(labels, truth, 6, background) == pytest.approx(expected)


def test_expected_dice_is_the_mean_over_masks_drawn_from_the_probabilities():
    rng = np.random.default_rng(1)
    probs = rng.dirichlet([0.5, 0.3, 0.2], (40, 40)).transpose(2, 0, 1)
    draws = (rng.random((200, 1, 40, 40)) > probs.cumsum(0)).sum(1)
    image, classes = expected_dice(probs, 0)
    assert image == pytest.approx(np.mean([dice(probs.argmax(0), truth, 3, 0) for truth in draws]), abs=0.005)
    assert image == pytest.approx(classes[1:].mean())


def test_an_empty_prediction_scores_the_probability_that_nothing_is_there():
    def score(peak, absent=0.5):
        foreground = np.full((40, 40), 1e-6)
        foreground[:8, :8] = peak
        return expected_dice(np.stack([1 - foreground, foreground]), 0, absent=absent)[0]

    assert score(1e-6) > 0.99 > score(0.05) > 0.3 > score(0.4)
    # Where nearly every image has an object, a blank prediction has missed it.
    assert score(0.05, absent=0.01) < 0.05 and score(0.05, absent=0.95) > 0.95
    water = np.array([1e-5, 1 - 2e-5, 1e-5])[:, None, None] * np.ones((40, 40))
    assert expected_dice(water, 0, absent=[0.5, 0.5, 1e-4])[0] > 0.99
    empty = np.zeros((4, 4), int)
    assert (dice(empty, empty, 2, 0), dice(empty, np.eye(4, dtype=int), 2, 0)) == (1, 0)


def test_leaving_pixels_out_equals_deleting_them():
    probs = np.random.default_rng(2).dirichlet([1, 1, 1], (10, 10)).transpose(2, 0, 1)
    valid = np.arange(10)[:, None].repeat(10, 1) < 4
    assert expected_dice(probs, valid=valid)[0] == pytest.approx(expected_dice(probs[:, :4])[0])


def test_the_background_is_found_by_name_or_as_the_first_of_two():
    names = (["polyp", "Background"], ["soil", "crop"], ["road", "car", "sky"])
    assert list(map(background_of, names)) == [1, 0, None]
