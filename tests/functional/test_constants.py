"""The constants in use are those that tools/benchmarks/derive_constants.py derives."""

import pytest

import derive_constants


@pytest.mark.parametrize(
    ("make", "stated_error"),
    [(derive_constants.smoothed_sigmoid, 0.002), (derive_constants.normal_quantile, 3e-5)],
)
def test_fitted_constants_agree_with_a_new_fit(make, stated_error):
    approximation = make()
    fitted = approximation.fit()
    assert approximation.in_use == pytest.approx(fitted, rel=0.15)
    assert approximation.largest_error(approximation.in_use) < stated_error
    assert approximation.largest_error(fitted) < stated_error


def test_the_hand_chosen_constants_have_their_stated_error():
    approximation = derive_constants.rest_variance()
    assert approximation.largest_error(approximation.in_use) == pytest.approx(0.25, abs=0.01)
