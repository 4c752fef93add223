"""Find images that occur in two splits, even after resizing or another compression."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial import KDTree

_SIDE = 16
# The correlation of two thumbnails above which they count as one image.
_ALIKE = 0.995
_CANDIDATES = 4


def thumbnail_of(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray | None:
    """One band at 16×16, with mean 0 and length 1. None for a flat image."""
    step = max(min(values.shape[:2]) // 256, 1)
    band = np.atleast_3d(values)[::step, ::step, min(values.ndim - 2, np.atleast_3d(values).shape[2] - 1)]
    if valid is not None:
        # A shared no-data corner would make any two scenes alike.
        known = valid[::step, ::step]
        band = np.where(known, band, band[known].mean() if known.any() else 0)
    small = cv2.resize(band.astype(np.float32), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype(float)
    length = np.linalg.norm(small - small.mean())
    return ((small - small.mean()) / length).astype(np.float32) if length > 1e-4 * np.abs(small).max() else None


def find_duplicates(own: Mapping[Path, np.ndarray], others: Mapping[Path, np.ndarray]) -> list[tuple[Path, Path]]:
    """Each image of `own` whose thumbnail is like one of `others`, with that image."""
    if not (own and others):
        return []
    first, second, paths = np.stack(list(own.values())), np.stack(list(others.values())), list(others)
    # Searching at 4×4 keeps the time far from that of comparing every pair. Pooling never lengthens a distance.
    coarse = [some.reshape(-1, 4, 4, 4, 4).mean((2, 4)).reshape(-1, 16) * 4 for some in (first, second)]
    reach = (2 - 2 * _ALIKE) ** 0.5
    _, nearest = KDTree(coarse[1]).query(coarse[0], _CANDIDATES, distance_upper_bound=reach)
    found: dict[Path, Path] = {}
    for (path, thumbnail), candidates in zip(own.items(), nearest, strict=True):
        for index in candidates[candidates < len(paths)]:
            if (thumbnail * second[index]).sum() > _ALIKE:
                found.setdefault(path, paths[index])
    return list(found.items())
