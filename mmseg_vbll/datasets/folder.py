"""A folder of images and a folder of masks."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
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
from mmseg_vbll.io.annotations.drawing import ShapeAnnotation
from mmseg_vbll.io.annotations.names import is_background
from mmseg_vbll.io.listing import Pair, Pairing, pair_files, without_extension
from mmseg_vbll.io.masks import ORIENTATIONS
from mmseg_vbll.labels import MaskEncoding, MaskSpec
from mmseg_vbll.labels.drafts import drafts_among, join_drafts
from mmseg_vbll.labels.spec import background_in


def holdout_hashes(names: Iterable[str], holdout: Mapping[str, Any]) -> dict[str, float]:
    """Hash each name to [0, 1]. A split made with this does not change when other files are added."""
    originals = {copy: group[0] for group in holdout.get("copies", ()) for copy in group}

    def hashed(name: str) -> float:
        name = originals.get(name, name)
        text = f"{holdout.get('seed', 0)}/{name.split(holdout['cut_at'])[0] if 'cut_at' in holdout else name}"
        return int.from_bytes(hashlib.sha256(os.fsencode(text)).digest()[:6], "big") / 2**48

    fixed = {hashed(name): end for end, part in enumerate(("val", "train")) for name in holdout.get(part, ())}
    return {name: fixed.get(own := hashed(name), own) for name in names}


@DATASETS.register_module()
class FolderSegDataset(BaseSegDataset):
    """Pairs files by name, whatever their extensions, and checks them all before a run.

    Args:
        mask_values: each class's number or RGB colour in the masks, or 'rest'. By default its index.
        void_values: the numbers or colours that mean "no label". By default `ignore_index`, in masks of numbers.
        unknown_values: numbers that stay as they are, for UncertaintyMetric's `unknown_ids`.
        mask_orientation: whether the mask of a photo with an EXIF rotation is 'upright', or lies as 'stored'.
        holdout: `dict(part='train' or 'val', share=…, seed=…)`, to split one folder in two. Its `copies`
            has lists of names that all go where their first does. Names count only up to `cut_at`. Those in its
            `val` or `train` always go there.
        check: whether `train`, `test` and `fit` check every file before they start.
        img_suffix: a suffix of the images' names that the masks' lack. An extension in it is ignored.
        seg_map_suffix: the same for masks.
        soft_edges: accept the values that smoothing or JPEG leaves between those listed.
        exclude: images to leave out, as paths below their folder.
        drafts: folders of corrected drafts, relative to `data_root`, to join by class name.
        export_names: each class's name in those drafts. By default its name in `metainfo`.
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
        drafts: Sequence[str] = (),
        export_names: Sequence[str] = (),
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
        self.holdout, self.check, self.exclude, self.drafts = holdout, check, set(exclude), drafts
        classes = list(self.metainfo["classes"])
        if len(export_names) not in (0, len(classes)):
            raise ConfigError(
                f"export_names has {len(export_names)} names for {len(classes)} classes. Give one each."
            )
        encoding = self._encoding(mask_values, void_values, unknown_values)
        encoding = dataclasses.replace(encoding, soft_edges=soft_edges, palette=self.metainfo["palette"])
        # Configs that are older than `background`, or written by hand, may list it second.
        if len(classes) == 2 and encoding.labels.get(0) == 1 and not any(map(is_background, classes)):
            self._metainfo.setdefault("background", 1)
        if (background := background_in(self._metainfo)) not in (None, *range(len(classes))):
            raise ConfigError(f"metainfo has background={background!r}. Give the index of a class, or None.")
        self.spec = MaskSpec(classes, encoding, background, mask_orientation, export_names=list(export_names))
        self.load_mask = LoadMask(self.spec)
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
            share, held = self.holdout["share"], self.holdout["part"] == "val"
            hashes = holdout_hashes((pair.name for pair in pairs), self.holdout)
            pairs = [pair for pair in pairs if (hashes[pair.name] < share) == held]
        return [pair for pair in pairs if pair.file_name not in self.exclude]

    def _find_pairs(self) -> tuple[Pairing, MaskSpec]:
        images = Path(self.data_prefix["img_path"])
        masks = Path(self.data_prefix.get("seg_map_path") or os.devnull)
        return pair_files(images, masks, self.img_suffix, self.seg_map_suffix), self.spec

    def load_data_list(self) -> list[dict[str, Any]]:
        pairing, spec = self._find_pairs()
        root = Path(os.path.abspath(self.data_prefix["img_path"]).partition(f"{os.sep}*")[0])
        found = drafts_among((Path(os.path.abspath(pair.image)) for pair in pairing.pairs), root)
        folders = sorted(
            {*found, *(Path(os.path.abspath(Path(self.data_root or "", own))) for own in self.drafts)}
        )
        self._pairing, self.load_mask.spec = join_drafts(pairing, spec, folders)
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
                entry.update(dict(drawing=pair.masks[0]) if isinstance(pair.masks[0], ShapeAnnotation) else {})
        return entries

    def as_split(self, name: str) -> Split:
        """Describe the files and how they are read, for a check."""
        used = {self.get_data_info(index)["img_path"] for index in range(len(self))}
        pairs = [pair for pair in self._pairing.pairs if str(pair.image) in used]
        return Split(
            name,
            dataclasses.replace(self._pairing, pairs=pairs),
            list(self.metainfo["classes"]),
            self.load_mask.spec if self.needs_masks else None,
            image_format_of(self.pipeline.transforms),
        )


def _loads_mask(step: Any) -> bool:
    if isinstance(step, Mapping):
        return "Annotation" in str(step["type"]) or _loads_mask(step.get("transforms", ()))
    return isinstance(step, list | tuple) and any(map(_loads_mask, step))
