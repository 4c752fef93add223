"""Learn from a sample of a dataset's whole masks how its objects should be cleaned."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from mmseg.registry import DATASETS

from mmseg_vbll.datasets.checks import Split
from mmseg_vbll.datasets.scan import PairStats
from mmseg_vbll.datasets.settings import plain_datasets
from mmseg_vbll.datasets.validation import describe_dataset
from mmseg_vbll.errors import DataError
from mmseg_vbll.labels.checks import is_sparse
from mmseg_vbll.objects.settings import learn_cleaning

_MOST_IMAGES, _MOST_PIXELS = 64, 2**25


def _whole_masks(splits: Sequence[Split]) -> Iterator[np.ndarray]:
    entries = [(split, split.masks, pair) for split in splits if split.masks for pair in split.pairing.pairs]
    pixels = 0
    for index in np.random.default_rng(0).permutation(len(entries))[:_MOST_IMAGES]:
        split, spec, pair = entries[index]
        # The data checks report a file that cannot be read.
        with suppress(DataError):
            if pair.masks and pixels < _MOST_PIXELS:
                labels = PairStats(pair, split.image_format).read_labels(spec)
                pixels += labels.size
                if not is_sparse(labels, spec.encoding.ignore_index):
                    yield labels


def cleaning_of_splits(splits: Sequence[Split], classes: int) -> dict[str, Any]:
    """What a checkpoint keeps as `meta[OBJECTS_KEY]`."""
    return learn_cleaning(_whole_masks(splits), classes)


def cleaning_of_config(cfg: Mapping[str, Any], classes: int) -> dict[str, Any]:
    """The same from a config's training masks, as far as they are at hand."""
    splits: list[Split] = []
    with suppress(Exception):  # A user's dataset class can fail in any way.
        for settings in plain_datasets(cfg["train_dataloader"]["dataset"]):
            splits += filter(None, [describe_dataset(cfg, "train", DATASETS.build(settings))])
    return cleaning_of_splits([split for split in splits if len(split.classes) == classes], classes)
