"""What the draft of an image shows: its labels, with the run's objects in place of their classes' pixels."""

import numpy as np
from scipy import ndimage

from mmseg_vbll.objects.finding import numbered
from mmseg_vbll.runs.folder import RunFolder


def drafted(run: RunFolder, name: str, with_unknown: bool = True) -> tuple[np.ndarray, np.ndarray | None]:
    """H×W labels, with K for no data and K + 1 for an unknown object, and any H×W numbers of the objects."""
    labels, spec = run.labels(name), run.spec.objects
    if spec is None:
        return labels, None
    objects = [found for found in run.objects_at(name).values() if with_unknown or found.label != spec.unknown]
    # Unknown objects are drawn last, over the others.
    objects.sort(key=lambda found: found.label)
    numbers = numbered(dict(enumerate(objects, 1)), run.place(name)[1])
    dropped = np.isin(labels, [*{*spec.learned} - {spec.unknown}]) & (numbers == 0)
    of_objects = np.array([0, *(found.label + (found.label == spec.unknown) for found in objects)], labels.dtype)
    labels = np.where(numbers, of_objects[numbers], labels)
    # What cleaning has taken from a class goes to the nearest other.
    for label in np.unique(labels[dropped]):
        if (others := ~dropped & (labels != label) & (labels < spec.unknown)).any():
            these = dropped & (labels == label)
            nearest = ndimage.distance_transform_edt(~others, return_distances=False, return_indices=True)[
                :, these
            ]
            labels[these], numbers[these], dropped[these] = labels[tuple(nearest)], numbers[tuple(nearest)], False
    return labels, numbers
