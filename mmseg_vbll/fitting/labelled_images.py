"""Load a config's training or validation images through its test pipeline, with their masks."""

import copy
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmseg.datasets import PackSegInputs
from mmseg.registry import DATASETS
from torch import Tensor

from mmseg_vbll.compat.configs import metrics_of
from mmseg_vbll.datasets.settings import is_mask_step, plain_datasets, testing_steps
from mmseg_vbll.datasets.wrappers import Entry, image_paths, unique_images, unseen
from mmseg_vbll.errors import DataError
from mmseg_vbll.labels.checks import is_sparse
from mmseg_vbll.labels.spec import background_in
from mmseg_vbll.models.geometry import check_geometry

# More add little to a sample of pixels, and the time grows with them.
_MAX_IMAGES = 8192
# How far decoding may run ahead of the network. One image always may, whatever its size.
_IMAGES_AHEAD, _PIXELS_AHEAD = 4, 2**24


def _with_masks(steps: Sequence[dict[str, Any]], split_steps: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put the split's own mask loader into the test pipeline, ahead of any step that relabels masks."""
    loader = next(filter(is_mask_step, [*split_steps, *steps]), dict(type="LoadAnnotations"))
    place = next((index for index, step in enumerate(steps) if is_mask_step(step)), None)
    return [*steps[:-1], loader, steps[-1]] if place is None else [*steps[:place], loader, *steps[place + 1 :]]


def _build_datasets(cfg: Config, split: str) -> list[Any]:
    """Build the split's datasets with the test pipeline, and without their wrappers."""
    steps = testing_steps(cfg)
    if not any(map(is_mask_step, steps)):
        steps = testing_steps(cfg, ("val", "test"))
    check_geometry(steps, cfg.filename)
    datasets, advice = [], f"Put the data there, or correct {split}_dataloader.dataset in {cfg.filename}."
    for settings in plain_datasets(cfg[f"{split}_dataloader"]["dataset"]):
        settings["pipeline"] = _with_masks(steps, settings.get("pipeline", ()))
        try:
            datasets.append(DATASETS.build(settings))
        except FileNotFoundError as error:
            raise DataError(f"{error.filename} does not exist. {advice}") from error
        except ValueError as error:  # mmengine's way to report an empty folder
            raise DataError(f"The {split} images cannot be listed ({error}). {advice}") from error
        for step in getattr(getattr(datasets[-1], "pipeline", None), "transforms", ()):
            if isinstance(step, PackSegInputs):
                step.meta_keys = (*step.meta_keys, "stroke_pixels", "unlisted_classes")
    return datasets


def evenly_spaced(entries: Sequence[Entry], limit: int) -> list[Entry]:
    count = min(len(entries), limit)
    return [entries[index * len(entries) // count] for index in range(count)]


def val_has_classes(cfg: Config) -> bool:
    """Return False if the validation masks only mark unknown objects."""
    return not any(metric.get("anomaly_masks") for metric in metrics_of(cfg, "val"))


def void_unknown_objects(mask: Tensor, cfg: Config, ignore_index: int) -> None:
    """Replace the validation metric's `unknown_ids` with void, in place."""
    for metric in metrics_of(cfg, "val"):
        for label in metric.get("unknown_ids", ()):
            mask[mask == label] = ignore_index


class LabelledImages:
    """Yields up to 8,192 evenly spaced images of a split, without the `excluded` files and their copies.

    Attributes:
        datasets: the split's datasets.
        paths: all their image files.
        total: the number of images before any were skipped for speed.
    """

    def __init__(self, cfg: Config, split: str, excluded: Sequence[Path] = ()) -> None:
        self._cfg, self._ignore_index = cfg, cfg.model.decode_head.get("ignore_index", 255)
        self.datasets = _build_datasets(cfg, split)
        entries = list(unique_images(self.datasets))
        self.paths, entries = image_paths(entries), unseen(entries, excluded)
        self.total, self._entries = len(entries), evenly_spaced(entries, _MAX_IMAGES)
        # Whether each mask that has been read is whole, or None if it is blank. Subsets share it.
        self._is_whole: dict[Entry, bool | None] = {}
        self._has_strokes: set[Entry] = set()
        self._unlisted: dict[Entry, Sequence[int]] = {}

    def _with(self, entries: list[Entry], total: int) -> "LabelledImages":
        part = copy.copy(self)
        part._entries, part.total = entries, total
        return part

    def subset(self, limit: int) -> "LabelledImages":
        """Return at most `limit` evenly spaced images."""
        return self._with(evenly_spaced(self._entries, limit), self.total)

    def split_last_fifth(self) -> tuple["LabelledImages", "LabelledImages"]:
        """Return images to train on and images to hold out, for a config with no validation split."""
        count = len(self) * 4 // 5
        rest, held_out = self._entries[:count], self._entries[count:]
        return self._with(rest, self.total * count // len(self)), self._with(held_out, len(held_out))

    def has_partial_masks(self) -> bool:
        """Return whether any mask that has been read so far is partial, or has strokes on it."""
        return any(self._is_whole.get(entry) is False or entry in self._has_strokes for entry in self._entries)

    def unlisted_classes(self) -> list[Sequence[int]]:
        """Return, for each image that has been read, the classes that its mask's background may hide."""
        return [self._unlisted.get(entry, ()) for entry in self._entries]

    @property
    def background(self) -> int | None:
        return background_in(self.datasets[0].metainfo)

    def with_whole_masks(self) -> "LabelledImages":
        for entry in self._entries:
            if entry not in self._is_whole:
                self._load(*entry)
        entries = [entry for entry in self._entries if self._is_whole[entry]]
        return self._with(entries, len(entries))

    def without(self, learned: Sequence[Path]) -> "LabelledImages":
        """Return the images that are no copies of these files."""
        return self._with(entries := unseen(self._entries, learned), len(entries))

    def __len__(self) -> int:
        return len(self._entries)

    def _load(self, dataset: Any, index: int) -> dict[str, Any]:
        try:
            packed = dataset[index]
            sample = packed["data_samples"]
            mask = None if "gt_depth_map" in sample else sample.gt_sem_seg.data
        except (OSError, AssertionError, AttributeError, KeyError) as error:
            files = dataset.get_data_info(index)
            name = files.get("seg_map_path", "which the config does not name")
            raise DataError(
                f"{files['img_path']} or its mask, {name}, cannot be loaded ({error}). Replace or remove the pair."
            ) from error
        if mask is not None:
            void_unknown_objects(mask, self._cfg, self._ignore_index)
            self._unlisted[dataset, index] = sample.get("unlisted_classes", ())
            if np.any(sample.get("stroke_pixels")):
                self._has_strokes.add((dataset, index))
            is_blank = bool((mask == self._ignore_index).all())
            self._is_whole[dataset, index] = (
                None if is_blank else not is_sparse(mask[0].numpy(), self._ignore_index)
            )
        return packed

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield the images in order, while threads decode the next few. Errors are raised in order too."""
        # A DataLoader would draw from torch's random numbers, and put a traceback into each error's message.
        with ThreadPoolExecutor(_IMAGES_AHEAD) as pool:
            started = (pool.submit(self._load, *entry) for entry in self._entries)
            pending, ahead = deque(islice(started, 1)), _IMAGES_AHEAD
            while pending:
                packed = pending.popleft().result()
                pixels = math.prod(packed["data_samples"].ori_shape)
                ahead = min(ahead, max(1, _PIXELS_AHEAD // pixels))
                pending.extend(islice(started, max(0, ahead - len(pending))))
                yield packed
