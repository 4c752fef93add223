import json

import numpy as np
import pytest

from mmseg_vbll.runs.value_counts import count_values, merge_counts


def random_planes(rng):
    shape = rng.integers(40, 400, 2)
    confidence = 1 - rng.beta(rng.uniform(0.2, 1), 4, shape).astype(np.float32)
    valid = rng.random(shape) < rng.uniform(0.3, 1)
    truth = np.where(rng.random(shape) < 0.2, 2, rng.random(shape) > confidence)
    maps = dict(confidence=confidence, novelty=rng.normal(100.3, 0.02, shape).astype(np.float32))
    maps = {name: np.where(valid, values, np.nan) for name, values in maps.items()}
    return maps | dict(labels=np.zeros(shape, int), truth=truth, valid=valid)


@pytest.mark.parametrize(("name", "sign"), [("confidence", -1), ("novelty", 1)])
def test_merged_counts_match_counting_every_pixel(name, sign):
    rng = np.random.default_rng(0)
    images = [random_planes(rng) for _ in range(8)]
    counts = json.loads(json.dumps([count_values(planes, 2) for planes in images]))
    merged = merge_counts(counts, [planes["truth"].size for planes in images])[name]
    values, truth = (np.concatenate([own[key][own["valid"]] for own in images]) for key in (name, "truth"))
    for limit in np.quantile(sign * values, [0.05, 0.5, 0.8, 0.99, 1]):
        for group, members in dict(all=truth >= 0, labelled=truth < 2, wrong=truth == 1).items():
            exact = (members & (sign * values <= limit)).sum()
            assert np.interp(limit, merged["edges"], merged[group]) == pytest.approx(exact, abs=members.sum() / 50)


def test_a_value_that_a_whole_image_has_is_a_step():
    counts = [count_values(dict(total=np.full((4, 4), value, np.float32)), 2) for value in (0, 0.5)]
    merged = merge_counts(counts, [10, 30])["total"]
    assert np.interp([0, 0.49, 0.5], merged["edges"], merged["all"]).tolist() == [10, 10, 40]


def test_an_image_with_no_data_counts_for_nothing_and_one_with_no_counts_spoils_the_run():
    empty = count_values(dict(total=np.full((4, 4), np.nan), valid=np.zeros((4, 4), bool)), 2)
    full = count_values(dict(total=np.ones((4, 4), np.float32)), 2)
    assert merge_counts([empty, full], [16, 16])["total"]["all"][-1] == 16
    assert merge_counts([empty], [16]) == {} and merge_counts([None, full], [16, 16]) is None
