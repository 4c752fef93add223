import pytest
import torch
from torch.nn.functional import adaptive_avg_pool2d

from mmseg_vbll.functional import InverseGammaNoise
from mmseg_vbll.functional.portable import _REPLACEMENTS, TabulatedNoise

SMALL = torch.logspace(-30, -0.01, 500)


@pytest.mark.parametrize(
    ("function", "values", "tolerance"),
    [
        (torch.log1p, torch.cat([SMALL, -SMALL, 1 / SMALL]), dict(rtol=1e-6, atol=0)),
        (torch.sigmoid, torch.linspace(-69, 30, 500), dict(rtol=1e-6, atol=0)),
        (torch.special.ndtri, torch.cat([SMALL, torch.linspace(0.01, 1 - 1e-6, 500)]), dict(rtol=0, atol=3e-5)),
    ],
)
def test_replacements_are_accurate(function, values, tolerance):
    torch.testing.assert_close(_REPLACEMENTS[function](values), function(values), **tolerance)


@pytest.mark.parametrize("bins", [1, 6, (2, 3)])
def test_pooling_has_torchs_bins(bins):
    maps = torch.randn(2, 3, 4, 13)
    torch.testing.assert_close(_REPLACEMENTS[adaptive_avg_pool2d](maps, bins), adaptive_avg_pool2d(maps, bins))


def test_tabulated_quantiles_are_the_computed_ones():
    noise = InverseGammaNoise(torch.tensor([1.1, 2.0, 300.0]).view(1, 3, 1), torch.full((1, 3, 1), 0.1))
    scores = torch.linspace(-4.6, 4.6, 37).view(-1, 1, 1, 1)
    torch.testing.assert_close(
        TabulatedNoise.of(noise).quantile(scores), noise.quantile(scores), rtol=1e-4, atol=0
    )
