"""An image's Dice: measured against a mask, or expected from the model's probabilities.

Both are the mean over the classes that occur in the prediction or the truth, without the background. An image
with no such class scores 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mmseg_vbll.io.annotations.class_names import is_background

# Probability that is spread over this share of an image counts as one independent chance of an object.
_OBJECT_SHARE = 0.01


def background_of(classes: Sequence[str], zero: int | None = None) -> int | None:
    """For a model that does not state its background: the class of that name or, of two, that of the mask value 0.

    `zero` is the index of the class whose mask value is 0, if that is not the first.
    """
    named = (index for index, name in enumerate(classes) if is_background(name))
    return next(named, int(zero == 1) if len(classes) == 2 else None)


def _mean_over_classes(dice: np.ndarray, occurs: np.ndarray, background: int | None) -> float:
    """`occurs` is each class's probability of counting."""
    if background is not None:
        dice, occurs = np.delete(dice, background), np.delete(occurs, background)
    return float(dice @ occurs / occurs.sum()) if (occurs == 1).any() else float(np.prod(1 - occurs))


def dice(labels: np.ndarray, truth: np.ndarray, classes: int, background: int | None = None) -> float:
    """The Dice of H×W `labels`. Pixels whose `truth` is no class are left out."""
    known = (truth >= 0) & (truth < classes)
    labels, truth = labels[known], truth[known]
    sizes = np.bincount(labels, minlength=classes)[:classes] + np.bincount(truth, minlength=classes)
    overlap = np.bincount(truth[labels == truth], minlength=classes)
    return _mean_over_classes(2 * overlap / np.maximum(sizes, 1), (sizes > 0).astype(float), background)


@dataclass(frozen=True)
class ClassSums:
    """What expected Dice needs of an image. Each has K values, and the first three are shares of its pixels.

    Attributes:
        predicted: the area that is predicted as the class.
        overlap: the sum of the class's probability within that area.
        missed: its sum elsewhere.
        peak: its largest value there.
    """

    predicted: np.ndarray
    overlap: np.ndarray
    missed: np.ndarray
    peak: np.ndarray

    @classmethod
    def of(cls, probs: np.ndarray, labels: np.ndarray) -> "ClassSums":
        """From K×P probabilities and P labels."""
        is_predicted = labels == np.arange(len(probs))[:, None]
        inside, outside, count = probs * is_predicted, probs * ~is_predicted, max(len(labels), 1)
        area, overlap, missed = (part.sum(1, dtype=np.float64) / count for part in (is_predicted, inside, outside))
        return cls(area, overlap, missed, outside.max(1, initial=0))

    def dice(self, background: int | None, prior: ArrayLike) -> tuple[float, np.ndarray]:
        """The expected Dice of the image and of each class. An unpredicted class scores 1 if it is absent."""
        predicted = self.predicted > 0
        absent = np.minimum(1 - self.peak, np.exp(-self.missed / _OBJECT_SHARE))
        # Only an empty prediction needs the prior. Which classes occur together differs too much between sites.
        if background is not None and not np.delete(predicted, background).any():
            prior = np.asarray(prior)
            absent = absent * prior / np.maximum(absent * prior + (1 - absent) * (1 - prior), 1e-300)
        class_dice = 2 * self.overlap / np.maximum(self.predicted + self.overlap + self.missed, 1e-300)
        image = _mean_over_classes(class_dice, np.where(predicted, 1, 1 - absent), background)
        return image, np.where(predicted, class_dice, absent)


def expected_dice(
    probs: np.ndarray, background: int | None = None, valid: np.ndarray | None = None, absent: ArrayLike = 0.5
) -> tuple[float, np.ndarray]:
    """The expected Dice of the most probable labels, for the image and for each class.

    For a class with the probabilities p and the predicted mask h, it is 2 Σ h·p / (Σ h + Σ p).

    Args:
        probs: K×H×W probabilities.
        background: the class that does not count towards the image's Dice.
        valid: H×W, false for pixels to leave out.
        absent: for each class, the share of images like this one that lack it. Only an empty prediction uses it.
    """
    probs = probs.reshape(len(probs), -1) if valid is None else probs[:, valid]
    return ClassSums.of(probs, probs.argmax(0)).dice(background, absent)
