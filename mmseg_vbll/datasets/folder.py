"""A folder of images and a folder of masks."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import Compose
from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from mmseg_vbll.compat.legacy_runner import on_dataset_built
from mmseg_vbll.datasets.checks import Split
from mmseg_vbll.datasets.settings import check_mask_options
from mmseg_vbll.datasets.transforms import LoadMask, image_format_of, with_our_loaders
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.annotations.drawing import Drawing
from mmseg_vbll.files.listing import Pair, Pairing, pair_files, without_extension
from mmseg_vbll.files.masks import ORIENTATIONS, MaskEncoding


def hash_to_unit_interval(name: str, seed: int) -> float:
    """Hash a name to [0, 1). A split made with this does not change when other files are added."""
    return int.from_bytes(hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest()[:6], "big") / 2**48


@DATASETS.register_module()
class FolderSegDataset(BaseSegDataset):
    """Pairs files by name, whatever their extensions, and checks them all before a run.

    Args:
        mask_values: each class's number or RGB colour in the masks, or 'rest'. By default its index.
        void_values: the numbers or colours that mean "no label". By default `ignore_index`, in masks of numbers.
        unknown_values: numbers that stay as they are, for UncertaintyMetric's `unknown_ids`.
        mask_orientation: whether the mask of a photo with an EXIF rotation is 'upright', or lies as 'stored'.
        holdout: `dict(part='train' or 'val', share=…, seed=…)`, to split one folder in two.
        check: whether `train`, `test` and `fit` check every file before they start.
        img_suffix: a suffix of the images' names that the masks' lack. An extension in it is ignored.
        seg_map_suffix: the same for masks.
        soft_edges: accept the values that smoothing or JPEG leaves between those listed.
        exclude: images to leave out, as paths below their folder.
        **kwargs: BaseSegDataset's arguments.
    """

    def __init__(
        self,
        mask_values: Sequence[Any] | None = None,
        void_values: Sequence[Any] | None = None,
        unknown_values: Sequence[int] = (),
        mask_orientation: str | None = None,
        holdout: Mapping[str, Any] | None = None,
        check: bool = True,
        img_suffix: str = "",
        seg_map_suffix: str = "",
        pipeline: Sequence[Any] = (),
        lazy_init: bool = False,
        soft_edges: bool = False,
        exclude: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        if mask_orientation not in (None, *ORIENTATIONS):
            raise ConfigError(f"mask_orientation={mask_orientation!r} is unknown. Choose 'upright' or 'stored'.")
        if holdout and not (holdout.get("part") in ("train", "val") and 0 < holdout.get("share", 0) < 1):
            raise ConfigError(
                f"holdout={holdout} is not a valid split. Give part='train' or 'val', and 0 < share < 1."
            )
        if not (kwargs.get("metainfo") or {}).get("classes", self.METAINFO.get("classes")):
            raise ConfigError("FolderSegDataset has no class names. Set metainfo=dict(classes=[…]).")
        super().__init__(img_suffix=img_suffix, seg_map_suffix=seg_map_suffix, lazy_init=True, **kwargs)
        self.holdout, self.check, self.exclude = holdout, check, set(exclude)
        encoding = self._encoding(mask_values, void_values, unknown_values)
        encoding = dataclasses.replace(encoding, soft_edges=soft_edges, palette=self.metainfo["palette"])
        self.load_mask = LoadMask(encoding, mask_orientation)
        check_mask_options(pipeline, self.reduce_zero_label)
        self.pipeline = Compose(with_our_loaders(pipeline, self.load_mask))
        self.needs_masks = any(map(_loads_mask, pipeline))
        if not lazy_init:
            self.full_init()
        on_dataset_built()

    def _encoding(self, values: Any, void: Any, unknown: Sequence[int]) -> MaskEncoding:
        classes, first = len(self.METAINFO.get("classes") or self.metainfo["classes"]), int(self.reduce_zero_label)
        values = range(first, first + classes) if values is None else values
        if len(values) != classes:
            raise ConfigError(f"mask_values has {len(values)} values for {classes} classes. Give one for each.")
        if min([self.ignore_index, *unknown]) < len(self.metainfo["classes"]):
            raise ConfigError(
                "ignore_index and unknown_values must lie above the class indices. To ignore a small value in "
                "the masks, list it in void_values, and list the classes' own in mask_values."
            )
        stated = void is not None
        if void is None:
            # In colour masks, 255 would be white.
            usual = () if any(map(np.ndim, values)) else (*[0] * first, self.ignore_index)
            void = [value for value in usual if value not in values]
        encoding = MaskEncoding.of(values, void, unknown, self.ignore_index)
        # mmseg fills `label_map` when `metainfo` keeps only some of METAINFO's classes.
        kept = {old: self.ignore_index if new == 255 else new for old, new in (self.label_map or {}).items()}
        labels = {value: kept.get(label, label) for value, label in encoding.labels.items()}
        return dataclasses.replace(encoding, labels=labels, void_is_stated=stated)

    def _select(self, pairs: list[Pair]) -> list[Pair]:
        if self.ann_file and not Path(self.ann_file).is_dir():
            lines = Path(self.ann_file).read_text(encoding="utf-8-sig").splitlines()
            names = {without_extension(line.strip().replace("\\", "/")) for line in lines} - {""}
            if absent := sorted(names - {pair.name for pair in pairs}):
                raise DataError(
                    f"{self.ann_file} lists images that do not exist: {', '.join(absent)}. Correct it."
                )
            pairs = [pair for pair in pairs if pair.name in names]
        if self.holdout:
            share, seed, held = self.holdout["share"], self.holdout.get("seed", 0), self.holdout["part"] == "val"
            pairs = [pair for pair in pairs if (hash_to_unit_interval(pair.name, seed) < share) == held]
        return [pair for pair in pairs if pair.file_name not in self.exclude]

    def _find_pairs(self) -> Pairing:
        images = Path(self.data_prefix["img_path"])
        masks = Path(self.data_prefix.get("seg_map_path") or os.devnull)
        return pair_files(images, masks, self.img_suffix, self.seg_map_suffix)

    def load_data_list(self) -> list[dict[str, Any]]:
        self._pairing = self._find_pairs()
        pairs = self._select(self._pairing.pairs)
        if not pairs:
            images = Path(self.data_prefix["img_path"])
            state = "holds no images of this split" if images.exists() else "does not exist"
            raise DataError(f"{images} {state}. Put the data there, or set the dataset's `data_root`.")
        shared: dict[str, Any] = dict(label_map=None, reduce_zero_label=self.reduce_zero_label, seg_fields=[])
        entries = [dict(shared, img_path=str(pair.image)) for pair in pairs]
        for entry, pair in zip(entries, pairs, strict=True):
            if len(pair.masks) == 1:
                entry["seg_map_path"] = os.fspath(pair.masks[0])
                entry.update(dict(drawing=pair.masks[0]) if isinstance(pair.masks[0], Drawing) else {})
        return entries

    def as_split(self, name: str) -> Split:
        """Describe the files and how they are read, for a check."""
        used = {self.get_data_info(index)["img_path"] for index in range(len(self))}
        pairs = [pair for pair in self._pairing.pairs if str(pair.image) in used]
        return Split(
            name,
            dataclasses.replace(self._pairing, pairs=pairs),
            list(self.metainfo["classes"]),
            self.load_mask.encoding if self.needs_masks else None,
            self.load_mask.orientation,
            image_format_of(self.pipeline.transforms),
            self.metainfo["palette"],
        )


def _loads_mask(step: Any) -> bool:
    if isinstance(step, Mapping):
        return "Annotation" in str(step["type"]) or _loads_mask(step.get("transforms", ()))
    return isinstance(step, list | tuple) and any(map(_loads_mask, step))
