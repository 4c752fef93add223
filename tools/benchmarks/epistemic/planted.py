"""Plant two kinds of doubt in a training set: a class with random labels, and one that only two images show."""

from dataclasses import replace

import numpy as np

from epistemic.data_sets import VOID, DataSet, Example, spread

#: For each data set, the class whose labels are random, and the rare one.
PLANTED = dict(camvid=("tree", "car"), dubai=("building", "water"), facades=("vegetation", "car"))
_IMAGES, _VAL_IMAGES = 20, 4


def planted_splits(data_set: DataSet, pool: list[Example]) -> dict[str, list[Example]]:
    """The rare class is void in all but two training images. The random labels are of any other class."""
    noisy, rare = (data_set.classes.index(name) for name in PLANTED[data_set.name])
    others, rng = [label for label in range(len(data_set.classes)) if label != rare], np.random.default_rng(0)
    examples = spread(pool, _IMAGES)
    val = [example.name for example in spread(examples[2:], _VAL_IMAGES)]
    showing = [e for e in examples if e.name not in val and (e.labels == rare).mean() > 0.01]
    kept = [example.name for example in spread(showing, 2)]
    splits: dict[str, list[Example]] = dict(train=[], val=[])
    for example in examples:
        labels = np.where(example.labels == noisy, rng.choice(others, example.labels.shape), example.labels)
        if example.name not in kept:
            labels[example.labels == rare] = VOID
        splits["val" if example.name in val else "train"].append(replace(example, labels=labels))
    return splits
