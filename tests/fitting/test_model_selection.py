import math
from contextlib import nullcontext

import pytest

from mmseg_vbll.fitting.model_selection import EFFECTIVE_PIXELS_GRID, GridSearch, Scores


@pytest.mark.parametrize(
    ("nlls", "expected"),
    [
        ({300: 1.2, 1000: 1.1, 3000: 1.01, 10_000: 1.0, 30_000: 1.05}, 10_000),
        ({30: 1.3, 100: 1.0, 300: 1.1, 1000: 1.2, 3000: 1.3}, 100),
    ],
)
def test_the_search_walks_either_way_to_the_lowest_nll(nlls, expected):
    search = object.__new__(GridSearch)
    search.scores = lambda index, _: Scores(50, nlls[EFFECTIVE_PIXELS_GRID[index]], 0)
    assert EFFECTIVE_PIXELS_GRID[search.lowest_nll_index(False)] == expected


@pytest.mark.parametrize(("best", "before", "expected"), [(0.5, 2.0, 0.42), (0.5, 1.005, 0.47), (3.0, 2.5, 1.0)])
def test_a_tie_goes_to_the_smaller_scale_unless_that_is_worse_than_the_plain_layer(best, before, expected):
    search = object.__new__(GridSearch)
    search.before, search._progress, search.scores = Scores(50, before, 0), nullcontext(), lambda *_, **__: None
    search._rescale_plain_layers = lambda scale: Scores(50, 1 + 0.5 * math.log(scale / best) ** 2, 0)
    assert search.select_scale(0.02).fallback_scale == pytest.approx(expected, abs=0.01)
