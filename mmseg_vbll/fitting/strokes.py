"""Weigh the pixels of clicks and strokes against those of whole masks."""

import cv2
import numpy as np
import torch
from torch import Tensor

#: This many clicks or strokes teach about as much as a whole mask.
STROKES_PER_MASK = 20


def pixel_weights(mask: Tensor, classes: int, strokes: np.ndarray) -> Tensor:
    """Return how many pixels of a whole mask each of an H×W mask's is worth. Void, which is `classes`, gets 0.

    A stroke's pixels are nearly one observation, so each connected piece of `strokes` is worth a fixed share of
    the image, or its own area if that is more. Together they gain at most the image's area.
    """
    labels, gain = mask.numpy(), np.zeros(mask.shape, np.float32)
    strokes = strokes & (labels < classes)
    for label in np.unique(labels[strokes]):
        piece = strokes & (labels == label)
        numbers = cv2.connectedComponents(piece.view(np.uint8))[1][piece]
        gain[piece] = np.maximum(labels.size / STROKES_PER_MASK / np.bincount(numbers)[numbers] - 1, 0)
    gain *= labels.size / max(gain.sum(dtype=float), labels.size)
    return torch.from_numpy(gain + (labels < classes))
