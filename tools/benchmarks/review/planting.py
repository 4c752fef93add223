"""Wrong regions for a mask, of the two kinds that people make."""

import cv2
import numpy as np

#: A planted region covers between these shares of its image.
AREA = 0.01, 0.05


def _patch(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = mask.shape
    radius, stretch = np.sqrt(rng.uniform(*AREA) * mask.size / np.pi), np.sqrt(rng.uniform(1, 3))
    centre = rng.uniform((radius, radius), (width - radius, height - radius))
    ellipse = centre.tolist(), (2 * radius * stretch, 2 * radius / stretch), rng.uniform(0, 180)
    return cv2.ellipse(np.zeros_like(mask), ellipse, (1,), cv2.FILLED) > 0


def _objects(mask: np.ndarray, classes: int) -> list[np.ndarray]:
    found = []
    for label in range(classes):
        _, parts, statistics, _ = cv2.connectedComponentsWithStats((mask == label).astype(np.uint8))
        shares = statistics[:, cv2.CC_STAT_AREA] / mask.size
        found += [parts == part for part in range(1, len(shares)) if AREA[0] <= shares[part] <= AREA[1]]
    return found


def plant(mask: np.ndarray, classes: int, kind: str, rng: np.random.Generator) -> np.ndarray:
    """A copy where an 'object' has a wrong class, or a 'patch' is painted in one. The class is drawn evenly."""
    objects = _objects(mask, classes) if kind == "object" else []
    region = objects[rng.integers(len(objects))] if objects else _patch(mask, rng)
    commonest = np.bincount(mask[region], minlength=classes)[:classes].argmax()
    return np.where(region, rng.choice(np.delete(np.arange(classes), commonest)), mask).astype(mask.dtype)
