"""Prepare an image to be looked at, and draw labels over it."""

from collections.abc import Sequence

import cv2
import numpy as np

from mmseg_vbll.io.images import sample_of, usual_range

_SQUARES, _MAX_GAIN, _TINT = 40, 8, 0.25


def for_display(picture: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    """Stretch an RGB picture that uses under half of its range, and draw a chequerboard where there is no data."""
    sample = sample_of(picture, valid)
    low, high = usual_range(sample) if sample.size else (0, 0)
    if 0 < (span := high - low) < 128:
        gain = min(255 / span, _MAX_GAIN)
        # Where the gain is capped, a dark image stays dark and a pale one pale.
        start = low * (255 - gain * span) / (255 - span)
        picture = cv2.LUT(picture, (start + gain * (np.arange(256) - low)).clip(0, 255).astype(np.uint8))
    if valid is None:
        return picture
    side = max(max(valid.shape) // _SQUARES, 2)
    rows, columns = (np.arange(length) // side % 2 for length in valid.shape)
    return np.where(valid[..., None], picture, np.array([235, 200], np.uint8)[rows[:, None] ^ columns, None])


def with_outlines(picture: np.ndarray, labels: np.ndarray, palette: Sequence[Sequence[int]]) -> np.ndarray:
    """Tint each class's regions with its colour, and outline them in it. What is no class stays clear."""
    colours = np.asarray(palette, np.uint8).take(labels, axis=0, mode="clip")
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    edges = cv2.morphologyEx(labels.astype(np.uint16), cv2.MORPH_GRADIENT, cross) > 0
    drawn = np.where(edges[..., None], colours, cv2.addWeighted(colours, _TINT, picture, 1 - _TINT, 0))
    return np.where(labels[..., None] < len(palette), drawn, picture)
