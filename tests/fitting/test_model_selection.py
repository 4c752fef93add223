import pytest

from mmseg_vbll.fitting.model_selection import EFFECTIVE_PIXELS_GRID, GridSearch, Scores


@pytest.mark.parametrize(
    ("nlls", "before", "expected"),
    [
        ({300: 1.2, 1000: 1.1, 3000: 1.01, 10_000: 1.0, 30_000: 1.05}, 2.0, 3000),
        ({300: 1.2, 1000: 1.1, 3000: 1.01, 10_000: 1.0, 30_000: 1.05}, 1.005, 10_000),
        ({30: 1.3, 100: 1.0, 300: 1.1, 1000: 1.2, 3000: 1.3}, 2.0, 100),
    ],
)
def test_the_search_takes_the_strongest_prior_that_loses_nothing(nlls, before, expected):
    search = object.__new__(GridSearch)
    search.before = Scores(50, before, 0)
    search.scores = lambda index, _: Scores(50, nlls[EFFECTIVE_PIXELS_GRID[index]], 0)
    assert (
        EFFECTIVE_PIXELS_GRID[search.strongest_prior_index(search.lowest_nll_index(False), False, 0.02)]
        == expected
    )
