"""The factor that gives the epistemic map its size."""

import pytest
import torch

from mmseg_vbll.functional.prediction import Prediction, with_temperature
from mmseg_vbll.functional.width import fit_width, widened


def test_the_odds_are_the_factor_times_the_root_of_the_variance_over_the_cube_root_of_the_total():
    epistemic, aleatoric = torch.tensor(8 / 101), torch.tensor(800 / 101)
    # Raw odds of 1:100 have the root 1:10. Times 10 and over ∛8 is 1:2, so a third of the total.
    assert float(widened(epistemic, aleatoric, 10)) == pytest.approx(8 / 3)
    # A variance of 36 takes their place: 6:2.
    assert float(widened(epistemic, aleatoric, 1, torch.tensor(36.0).log())) == pytest.approx(6)


@pytest.mark.parametrize("factor", [1e-6, 1.0, 1e6])
def test_it_stays_between_zero_and_the_total(factor):
    epistemic, aleatoric = torch.cartesian_prod(*[torch.tensor([0, 1e-30, 1e-7, 0.3, 5])] * 2).T
    wider = widened(epistemic, aleatoric, factor)
    assert (wider >= 0).all() and (wider <= epistemic + aleatoric).all()
    assert (wider[epistemic == 0] < 1e-4 * factor).all()


@pytest.mark.parametrize("share", [0.001, 0.2, 0.9])
@pytest.mark.parametrize("has_variance", [False, True])
def test_the_fitted_factor_reaches_the_weighted_share(share, has_variance):
    epistemic, aleatoric, weights = 1e-3 * torch.rand(500), torch.rand(500), torch.rand(500) ** 4
    log_variance = 6 + torch.randn(500) if has_variance else None
    factor = fit_width(epistemic, aleatoric, weights, share, log_variance)
    wider = widened(epistemic, aleatoric, factor, log_variance)
    assert float(weights @ wider / (weights @ (epistemic + aleatoric))) == pytest.approx(share, rel=1e-4)


def test_a_temperature_keeps_the_labels_and_the_epistemic_share():
    log_probs = torch.randn(50, 4).log_softmax(1)
    total = torch.special.entr(log_probs.exp()).sum(1)
    sharper = with_temperature(Prediction(log_probs, total, 0.7 * total, 0.3 * total), 0.5)
    squares = log_probs.exp().square()
    torch.testing.assert_close(sharper.log_probs.exp(), squares / squares.sum(1, keepdim=True))
    torch.testing.assert_close(sharper.total, torch.special.entr(sharper.log_probs.exp()).sum(1))
    torch.testing.assert_close(sharper.epistemic, 0.3 * sharper.total)
