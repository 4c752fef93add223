"""Mark the pixels with no data in a prediction: NaN in the maps, and a label that is no class."""

from collections.abc import Mapping

import numpy as np


def no_data_label(classes: int) -> int:
    return 255 if classes <= 255 else 65535


def mark_no_data(
    arrays: Mapping[str, np.ndarray], valid: np.ndarray | None, classes: int
) -> dict[str, np.ndarray]:
    """Takes what `models.samples.arrays_of` gives, and the H×W pixels that hold data."""
    if valid is None:
        return dict(arrays)
    fills = dict(labels=np.int32(no_data_label(classes)), truth=np.int32(classes))
    return {name: np.where(valid, values, fills.get(name, np.float32("nan"))) for name, values in arrays.items()}
