"""Learn from labels that say less than a whole mask: strokes, and a background that may hide a class."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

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


def hidden_in_background(
    tokens: Tensor, labels: Tensor, images: Tensor, unlisted: Mapping[int, Sequence[int]], background: int
) -> Tensor:
    """Return which of P pixels are labelled background, but look like a class that their image could not show.

    `tokens` is P×C, and `unlisted` has those classes by the index of the image. Along the direction of a class's
    mean token, such a pixel lies nearer to that class than to the typical background.
    """
    hidden, centre = torch.zeros_like(labels, dtype=torch.bool), tokens.mean(0)
    for label in {label for own in unlisted.values() for label in own}:
        lacking = images.new_tensor([image for image, own in unlisted.items() if label in own])
        doubtful, shown = (labels == background) & torch.isin(images, lacking), labels == label
        if doubtful.any() and shown.any():
            direction = normalize(tokens[shown].mean(0) - centre, dim=0)
            likeness = torch.cat([normalize(chunk - centre) @ direction for chunk in tokens.split(2**13)])
            hidden |= doubtful & (likeness > (likeness[shown].median() + likeness[doubtful].median()) / 2)
    return hidden
