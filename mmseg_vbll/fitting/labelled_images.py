"""A config's training or validation images with their masks, as the model sees images when it is tested."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from mmengine import Config
from mmseg.registry import DATASETS

from mmseg_vbll.compat.configs import metrics_of
from mmseg_vbll.datasets.seen_images import image_paths, unseen
from mmseg_vbll.datasets.settings import is_mask_step, plain_datasets, testing_steps
from mmseg_vbll.datasets.validation import describe_dataset
from mmseg_vbll.datasets.wrappers import unique_images
from mmseg_vbll.errors import DataError
from mmseg_vbll.io.masks import is_sparse
from mmseg_vbll.models.tiling.geometry import check_geometry

# More add little to a sample of pixels, and the time grows with them.
_MOST_IMAGES = 8192
# How far decoding may run ahead of the network. One image always may, whatever its size.
_MOST_AHEAD, _PIXELS_AHEAD = 4, 2**24


def _with_masks(steps: Sequence[dict[str, Any]], own_steps: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Masks are loaded as the split itself loads them, and ahead of any test step that relabels them."""
    loader = next(filter(is_mask_step, [*own_steps, *steps]), dict(type="LoadAnnotations"))
    place = next((index for index, step in enumerate(steps) if is_mask_step(step)), None)
    return [*steps[:-1], loader, steps[-1]] if place is None else [*steps[:place], loader, *steps[place + 1 :]]


def _evenly_spaced(entries: list[Any], most: int) -> list[Any]:
    count = min(len(entries), most)
    return [entries[index * len(entries) // count] for index in range(count)]


class LabelledImages:
    """Up to 8,192 images of a split, evenly spaced. `total` is how many it has, besides any `learned` ones."""

    def __init__(self, cfg: Config, split: str, learned: Sequence[Path] = ()) -> None:
        datasets = []
        self._unknown_ids = [label for metric in metrics_of(cfg, "val") for label in metric.get("unknown_ids", ())]
        self._ignore_index = cfg.model.decode_head.get("ignore_index", 255)
        steps = testing_steps(cfg)
        if not any(map(is_mask_step, steps)):
            steps = testing_steps(cfg, ("val", "test"))
        check_geometry(steps, cfg.filename)
        for settings in plain_datasets(cfg[f"{split}_dataloader"]["dataset"]):
            settings["pipeline"] = _with_masks(steps, settings.get("pipeline", ()))
            advice = f"Put the data there, or correct {split}_dataloader.dataset in {cfg.filename}."
            try:
                datasets.append(DATASETS.build(settings))
            except FileNotFoundError as error:
                raise DataError(f"{error.filename} does not exist. {advice}") from error
            except ValueError as error:  # mmengine's way to report an empty folder
                raise DataError(f"The {split} images cannot be listed ({error}). {advice}") from error
        self.datasets = datasets
        described = describe_dataset(cfg, split, datasets[0])
        self.encoding = described.encoding if described else None
        self.image_format = described.image_format if described else None
        self.metainfo = datasets[0].metainfo
        everything = list(unique_images(datasets))
        self.paths, everything = image_paths(everything), unseen(everything, learned)
        self.total, self._chosen = len(everything), _evenly_spaced(everything, _MOST_IMAGES)

    def _with(self, chosen: list[tuple[Any, int]], total: int) -> "LabelledImages":
        part = copy.copy(self)
        part._chosen, part.total = chosen, total
        return part

    def spread(self, count: int) -> "LabelledImages":
        """At most `count` of the images, evenly spaced."""
        return self._with(_evenly_spaced(self._chosen, count), self.total)

    def last_fifth_held_out(self) -> tuple["LabelledImages", "LabelledImages"]:
        """The rest and the held-out images, for a config with no validation split."""
        count = len(self) * 4 // 5
        rest, held_out = self._chosen[:count], self._chosen[count:]
        return self._with(rest, self.total * count // len(self)), self._with(held_out, len(held_out))

    def are_sparse(self) -> bool:
        """Whether most masks hold only strokes, judged by some of them."""
        masks = (packed["data_samples"].gt_sem_seg.data[0].numpy() for packed in self.spread(16))
        votes = [is_sparse(mask, self._ignore_index) for mask in masks if (mask != self._ignore_index).any()]
        return 2 * sum(votes) > len(votes)

    def __len__(self) -> int:
        return len(self._chosen)

    def _load(self, dataset: Any, index: int) -> dict[str, Any]:
        try:
            packed = dataset[index]
            mask = packed["data_samples"].gt_sem_seg.data
        except (OSError, AssertionError, AttributeError, KeyError) as error:
            files = dataset.get_data_info(index)
            name = files.get("seg_map_path", "which the config does not name")
            raise DataError(
                f"{files['img_path']} or its mask, {name}, cannot be loaded ({error}). Replace or remove the pair."
            ) from error
        for label in self._unknown_ids:
            mask[mask == label] = self._ignore_index
        return packed

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield the images in order, while threads decode the next few. An error comes in its image's turn."""
        # A DataLoader would draw from torch's random numbers, and put a traceback into each error's message.
        with ThreadPoolExecutor(_MOST_AHEAD) as pool:
            started = (pool.submit(self._load, *entry) for entry in self._chosen)
            pending, ahead = deque(islice(started, 1)), _MOST_AHEAD
            while pending:
                packed = pending.popleft().result()
                pixels = packed["data_samples"].gt_sem_seg.data.numel()
                ahead = min(ahead, max(1, _PIXELS_AHEAD // pixels))
                pending.extend(islice(started, max(0, ahead - len(pending))))
                yield packed
