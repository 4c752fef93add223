"""Tiles of a feature map that already has the image's size."""

import pytest
import torch

from mmseg_vbll.models.resampling import Axis, resampled_tiles


@pytest.mark.parametrize("flipped", [False, True])
def test_cells_that_are_the_pixels_come_back_as_they_are_but_for_a_flip(flipped):
    cells, joined = torch.randn(3, 7, 9), torch.empty(3, 7, 9)
    axes = Axis(7, False, (0, 0), (0,), 7), Axis(9, flipped, (0, 0), (0,), 9)
    for rows, columns, tile in resampled_tiles(lambda top: cells, *axes, False, (3, 4)):
        joined[:, rows, columns] = tile[0]
    assert torch.equal(joined, cells.flip(2) if flipped else cells)
