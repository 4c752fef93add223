"""The weights of strokes, and the background that may hide a class."""

from types import SimpleNamespace

import pytest
import torch

from mmseg_vbll.fitting.hidden_classes import without_hidden_classes
from mmseg_vbll.fitting.sampling import PixelSample
from mmseg_vbll.fitting.strokes import pixel_weights


def test_a_click_and_a_long_stroke_weigh_the_same_and_a_large_patch_its_area():
    mask = torch.full((100, 100), 2)
    mask[0, 0], mask[10, :60], mask[50:, :20] = 0, 0, 1
    weights = pixel_weights(mask, 2, (mask < 2).numpy())
    assert [weights[rows].sum() for rows in (0, 10, slice(50, None))] == pytest.approx([500, 500, 1000])
    assert not weights[mask == 2].any()


def test_strokes_stand_out_of_a_whole_mask_but_many_weigh_no_more_than_one_mask():
    mask, strokes = torch.zeros(100, 100, dtype=torch.long), torch.zeros(100, 100, dtype=torch.bool)
    strokes[7, :10] = True
    assert pixel_weights(mask, 2, strokes.numpy()).unique().tolist() == [1, 50]
    strokes[::4, ::4] = True
    assert pixel_weights(mask, 2, strokes.numpy()).sum() == pytest.approx(20_000, rel=1e-4)


def test_only_the_background_that_could_not_show_a_class_is_doubted():
    generator = torch.Generator().manual_seed(0)
    # Each of three images has 90 pixels of soil, and 10 that look like weeds. Only the last marks those.
    looks, images = (torch.arange(300) % 100 >= 90).long(), torch.arange(300) // 100
    features = torch.eye(8)[looks] + 0.05 * torch.randn(300, 8, generator=generator)
    sample = PixelSample(features, looks * (images == 2), torch.ones(300), images)
    source = SimpleNamespace(background=0, unlisted_classes=lambda: [[1], [], []])
    kept = without_hidden_classes(sample, source, 8)
    assert torch.equal(kept.features, features[~((looks == 1) & (images == 0))])
