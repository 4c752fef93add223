"""Draw the pixels with no data as a chequerboard, which no class's colour and no map's can be mistaken for."""

from collections.abc import Sequence

import numpy as np

_SQUARES = 40


def with_chequers(picture: np.ndarray, valid: np.ndarray) -> np.ndarray:
    side = max(max(valid.shape) // _SQUARES, 2)
    rows, columns = (np.arange(length) // side % 2 for length in valid.shape)
    return np.where(valid[..., None], picture, np.array([235, 200], np.uint8)[rows[:, None] ^ columns, None])


def label_colours(labels: np.ndarray, palette: Sequence[Sequence[int]], picture: np.ndarray) -> np.ndarray:
    """Each label's colour. Where a label is no class, the `picture` shows."""
    colours = np.asarray(palette, np.uint8).take(labels, axis=0, mode="clip")
    return colours if labels.max() < len(palette) else np.where(labels[..., None] < len(palette), colours, picture)
