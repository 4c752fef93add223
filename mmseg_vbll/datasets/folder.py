"""A dataset that reads a user's folders of images and masks in place."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import Compose
from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from mmseg_vbll.datasets.checks import Split
from mmseg_vbll.datasets.joined import group_by_image
from mmseg_vbll.datasets.settings import check_mask_options, is_mask_step
from mmseg_vbll.datasets.transforms import LoadMask, image_format_of, with_our_loaders
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations.class_names import is_background
from mmseg_vbll.io.annotations.shapes import ShapeAnnotation
from mmseg_vbll.io.listing import Pair, Pairing, pair_files, without_extension
from mmseg_vbll.labels import MaskEncoding, MaskSpec
from mmseg_vbll.labels.by_name import drafts_among, join_drafts
from mmseg_vbll.labels.mask_file import ORIENTATIONS
from mmseg_vbll.labels.spec import background_in


def holdout_hashes(names: Iterable[str], holdout: Mapping[str, Any]) -> dict[str, float]:
    """Hash each name to [0, 1]. Those under the holdout's share are 'val', whatever other files are added."""
    originals = {copy: group[0] for group in holdout.get("copies", ()) for copy in group}

    def hashed(name: str) -> float:
        name = originals.get(name, name)
        if "cut_at" in holdout:
            name = name.split(holdout["cut_at"])[0]
        text = f"{holdout.get('seed', 0)}/{name}"
        return int.from_bytes(hashlib.sha256(os.fsencode(text)).digest()[:6], "big") / 2**48

    # Names that are pinned to a side, and their copies, get 0 or 1, which no share can move.
    pinned = {hashed(name): end for part, end in (("val", 0), ("train", 1)) for name in holdout.get(part, ())}
    return {name: pinned.get(value := hashed(name), value) for name in names}


@DATASETS.register_module()
class FolderSegDataset(BaseSegDataset):
    """Pairs files by name, whatever their extensions, and checks them all before a run.

    Args:
        mask_values: each class's number or RGB colour in the masks, 'rest', or None if they cannot hold it. By
            default its index.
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
        only: the images to keep, named as in `exclude`. By default all.
        joined: the settings of further such datasets, which get this one's `metainfo` and pipeline. Where an image
            file has the bytes of an earlier one, its mask corrects that one's.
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
        only: Sequence[str] | None = None,
        joined: Sequence[Mapping[str, Any]] = (),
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
        self.only, self.joined = None if only is None else set(only), joined
        classes = list(self.metainfo["classes"])
        if len(export_names) not in (0, len(classes)):
            raise ConfigError(
                f"export_names has {len(export_names)} names for {len(classes)} classes. Give one each."
            )
        encoding = self._encoding(mask_values, void_values, unknown_values)
        encoding = replace(encoding, soft_edges=soft_edges, palette=self.metainfo["palette"])
        # With no stated background, it is the class that is 0 in the masks, even if that is listed second.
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

    def _encoding(self, values: Any, void: Any, unknown: Sequence[int]) -> MaskEncoding:
        """Combine `mask_values`, `void_values` and `unknown_values` with mmseg's ways to relabel."""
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
        return replace(encoding, labels=labels, void_is_stated=stated)

    def _select(self, pairs: list[Pair]) -> list[Pair]:
        """Keep the pairs that `ann_file`, `holdout`, `only` and `exclude` leave in this split."""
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
        pairs = [pair for pair in pairs if self.only is None or pair.file_name in self.only]
        return [pair for pair in pairs if pair.file_name not in self.exclude]

    def _find_pairs(self) -> tuple[Pairing, MaskSpec]:
        images = Path(self.data_prefix["img_path"])
        masks = Path(self.data_prefix.get("seg_map_path") or os.devnull)
        return pair_files(images, masks, self.img_suffix, self.seg_map_suffix), self.spec

    def own_pairs(self) -> tuple[Pairing, MaskSpec]:
        """Return this split's pairs and how to read them, without those of the `joined` datasets."""
        pairing, spec = self._find_pairs()
        root = Path(os.path.abspath(self.data_prefix["img_path"]).partition(f"{os.sep}*")[0])
        drafts = {Path(os.path.abspath(Path(self.data_root or "", folder))) for folder in self.drafts}
        drafts.update(drafts_among((Path(os.path.abspath(pair.image)) for pair in pairing.pairs), root))
        pairing, spec = join_drafts(pairing, spec, sorted(drafts))
        if not (pairing.pairs or root.exists()):
            raise DataError(f"{root} does not exist. Put the data there, or set the dataset's `data_root`.")
        return replace(pairing, pairs=self._select(pairing.pairs)), spec

    def load_data_list(self) -> list[dict[str, Any]]:
        self._pairing, spec = self.own_pairs()
        parts, by_file = [self._pairing.pairs], dict(spec.by_file)
        shared = dict(metainfo=self.metainfo, ignore_index=self.ignore_index, lazy_init=True)
        for settings in self.joined:
            pairing, own_spec = DATASETS.build({**settings, **shared}).own_pairs()
            parts.append(pairing.pairs)
            masks = (mask for pair in pairing.pairs for mask in pair.masks)
            by_file |= {os.path.abspath(mask): replace(own_spec.for_file(mask), by_file={}) for mask in masks}
        self.load_mask.spec, self._groups = replace(spec, by_file=by_file), group_by_image(parts)
        if not self._groups:
            images = self.data_prefix["img_path"]
            raise DataError(
                f"{images} holds no images of this split. Put the data there, or set the dataset's `data_root`."
            )
        return [self._data_info(*group) for group in self._groups]

    def _data_info(self, pair: Pair, *later: Pair) -> dict[str, Any]:
        info: dict[str, Any] = dict(
            label_map=None, reduce_zero_label=self.reduce_zero_label, seg_fields=[], img_path=str(pair.image)
        )
        if len(pair.masks) == 1:
            info["seg_map_path"] = os.fspath(pair.masks[0])
            if isinstance(pair.masks[0], ShapeAnnotation):
                info["drawing"] = pair.masks[0]
        return info | (dict(corrections=[mask for other in later for mask in other.masks]) if later else {})

    def as_split(self, name: str) -> Split:
        """Describe the files and how they are read, for a check."""
        used = {self.get_data_info(index)["img_path"] for index in range(len(self))}
        pairs = [pair for group in self._groups if str(group[0].image) in used for pair in group]
        return Split(
            name,
            replace(self._pairing, pairs=pairs),
            list(self.metainfo["classes"]),
            self.load_mask.spec if self.needs_masks else None,
            image_format_of(self.pipeline.transforms),
        )


def _loads_mask(step: Any) -> bool:
    """Return whether a step's settings, or any that are nested in them, load masks."""
    if isinstance(step, Mapping):
        return is_mask_step(step) or _loads_mask(step.get("transforms", ()))
    return isinstance(step, list | tuple) and any(map(_loads_mask, step))
