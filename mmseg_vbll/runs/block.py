"""A rectangle of one image's prediction, as it is handed to a run's writer."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

#: Arrays by (map name, statistic) that merge by addition. The name is "" for statistics of the probabilities.
MetricState = dict[tuple[str, str], np.ndarray]


@dataclass(frozen=True)
class Block:
    """The prediction for H×W pixels of an image. A small image is one block.

    Attributes:
        arrays: by name, the H×W maps and `labels`, and any K×H×W `probs`. With a mask also `truth`, in which void
            is K, and `suspect`, the log odds of the prediction over the mask.
        top: its first row in the image.
        left: its first column.
        valid: H×W, false where there is no data. None if every pixel holds some.
        sampled_probs: K×h×w probabilities at a grid of its pixels, which expected Dice needs.
        sampled_at: that grid's rows and columns within the block, as slices with a step.
        metric_state: its pixels' statistics against the mask. The run adds these up.
    """

    arrays: Mapping[str, np.ndarray]
    top: int = 0
    left: int = 0
    valid: np.ndarray | None = None
    sampled_probs: np.ndarray | None = None
    sampled_at: tuple[slice, slice] = (slice(None, None, 1), slice(None, None, 1))
    metric_state: MetricState | None = None


def no_data_label(classes: int) -> int:
    return 255 if classes <= 255 else 65535


def mark_no_data(
    arrays: Mapping[str, np.ndarray], valid: np.ndarray | None, classes: int
) -> dict[str, np.ndarray]:
    """A block's arrays with NaN in the maps, and a label that is no class, wherever `valid` is false."""
    if valid is None:
        return dict(arrays)
    fills = dict(labels=np.int32(no_data_label(classes)), truth=np.int32(classes))
    return {name: np.where(valid, values, fills.get(name, np.float32("nan"))) for name, values in arrays.items()}
