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
