"""`--labels`: pair images with a folder of masks or an export, and settle what its values mean to a model."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import ConfigError, DataError, refuse
from mmseg_vbll.io.annotations import AnnotationSet, DraftList, find_annotations
from mmseg_vbll.io.annotations.class_names import is_background, name_key
from mmseg_vbll.io.annotations.drafts import file_checksum
from mmseg_vbll.io.decoded_image import DecodedImage
from mmseg_vbll.io.decoding import decode, is_georeferenced
from mmseg_vbll.io.listing import Pair, PathIndex, pair_by_path_ending
from mmseg_vbll.io.mask_values import REST, as_value, parse_value
from mmseg_vbll.labels.by_name import class_labels, is_placeholder, marked_values, spec_by_name
from mmseg_vbll.labels.checks import hidden_foreground, only_mask, palette_problems, shared_masks
from mmseg_vbll.labels.mask_file import ImageInfo, Mask, MaskFiles, read_aligned
from mmseg_vbll.labels.soft_edges import FAR
from mmseg_vbll.labels.spec import USUAL_VOID, MaskEncoding, MaskSpec
from mmseg_vbll.log import logger

_FIX = (
    "Rename the classes in the config to match. Or name those that the model lacks with --unknown, to score them "
    "as unknown objects, or with --void, to leave them out."
)


@dataclass(frozen=True)
class LabelSet:
    """A pair for each image, and how its labels are read.

    `decoded` has masks that need not be decoded again. `from_tool` is false for plain masks, and drafts as PNG.
    `drafts` is the list of a folder of drafts.
    """

    pairs: list[Pair]
    spec: MaskSpec
    decoded: dict[object, Mask]
    from_tool: bool = False
    drafts: DraftList | None = None

    @property
    def labelled(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.masks]

    def _image_info(
        self, pair: Pair, size: Sequence[int], valid: np.ndarray | None = None, image: DecodedImage | None = None
    ) -> ImageInfo:
        orientation = self.spec.for_file(only_mask(pair)).orientation
        georeferenced = image.georeferenced if image else is_georeferenced(pair.image)
        # The image is needed only for its EXIF orientation.
        may_be_rotated = not georeferenced and orientation != "upright"
        if not image and may_be_rotated and (orientation or pair.image.is_file()):
            image = decode(pair.image)
        return ImageInfo(pair.image, size, image.orientation if image else 1, valid, georeferenced)

    def read(
        self, pair: Pair, size: Sequence[int], valid: np.ndarray | None = None, image: DecodedImage | None = None
    ) -> np.ndarray:
        """H×W labels, which are void where the image is not `valid`. Raises DataError if they are unusable."""
        info, source = self._image_info(pair, size, valid, image), only_mask(pair)
        spec = self.spec.for_file(source)
        decoded = self.decoded.pop(source, None) if isinstance(source, Path) else None
        return spec.encoding.apply(spec.read_checked(info, source, decoded))

    @cached_property
    def _has_many_values(self) -> bool:
        return any(len(mask.counts) > 2 for mask in MaskFiles(self.pairs))

    def instances(self, pair: Pair, size: Sequence[int]) -> np.ndarray | None:
        """H×W values that differ between touching objects. None if the labels hold only classes.

        Each shape is an object, and so is each value of a class that has the `rest`. A draft has gaps between its
        objects.
        """
        source = only_mask(pair)
        spec = self.spec.for_file(source)
        mask = read_aligned(self._image_info(pair, size), source, spec.orientation, numbered=True)
        if not isinstance(source, Path):
            return mask.codes
        if self.drafts and spec is self.spec and not mask.content.is_grey:
            return np.zeros(size, np.uint8)
        if REST not in spec.encoding.labels or not self._has_many_values:
            return None
        # Smoothed edges have many values too, but few of their pixels have the next one's.
        is_edge = mask.codes[:, 1:] != mask.codes[:, :-1]
        return mask.codes if (is_edge[:, 1:] & is_edge[:, :-1]).sum() <= is_edge.sum() / 4 else None


def annotations_at(path: Path) -> AnnotationSet | None:
    """The export that `--labels` names, or None for a folder of masks."""
    annotations = find_annotations(path)
    if not (annotations or path.is_dir()):
        raise DataError(f"{path} is not a folder, nor COCO's JSON or YOLO's YAML. Give --labels one of those.")
    if annotations and annotations.has_shapes and path.is_dir():
        # As in `init`, masks come before the shapes that they were made from.
        labelled = PathIndex(pair.image for pair in annotations.pairs)
        for file in annotations.unlabelled:
            in_mask_folder = re.search("mask|label|ann|gt", os.path.relpath(file.parent, path), re.I)
            if in_mask_folder and labelled.find(file.stem.removesuffix("_mask")):
                return None
    return annotations


def _by_original(inputs: Collection[Path], annotations: AnnotationSet) -> dict[Path, list[Path]]:
    """The draft of each input that has one. An original that was moved is known by its name and its bytes."""
    by_real_path, by_file_name = {os.path.realpath(image): image for image in inputs}, defaultdict(list)
    for image in inputs:
        by_file_name[unicodedata.normalize("NFC", image.name)].append(image)
    in_place, moved = {}, {}
    for draft, original in annotations.originals.items():
        if unmoved := by_real_path.get(os.path.realpath(original.path)):
            in_place[unmoved] = [draft]
            continue
        named = by_file_name[unicodedata.normalize("NFC", Path(original.path).name)]
        same = [image for image in named if image.is_file() and file_checksum(image) == original.checksum]
        if len(same := PathIndex(same).find(original.path)) == 1:
            moved[same[0]] = [draft]
    return moved | in_place


def _by_path_ending(inputs: Collection[Path], images: Collection[Path]) -> dict[Path, list[Path]]:
    """The match must hold both ways, or a/1.jpg and b/1.jpg would share one annotation."""
    absolute = {image: Path(os.path.abspath(image)) for image in inputs}
    input_index, image_index = PathIndex(absolute.values()), PathIndex(images)
    return {
        image: [other for other in image_index.find(path) if input_index.find(other) == [path]]
        for image, path in absolute.items()
    }


def pair_with_annotations(names: Mapping[Path, str], annotations: AnnotationSet) -> list[Pair]:
    """Give each image its own annotation, or its draft's, or else that of the image named like it."""
    masks: dict[Path, dict[Any, None]] = {image: {} for image in annotations.unlabelled}
    for pair in (*annotations.orphans, *annotations.pairs):
        masks.setdefault(pair.image, {}).update(dict.fromkeys(pair.masks))
    by_real_path = {os.path.realpath(image): image for image in masks}
    matches = _by_path_ending(names, [image for image in masks if image not in annotations.originals])
    matches |= _by_original(names, annotations)
    matches |= {
        image: [by_real_path[real]] for image in names if (real := os.path.realpath(image)) in by_real_path
    }
    # The ends of their paths cannot tell `a` from `day1/a`, nor a.jpg from a.png. Their whole names can.
    taken = {*annotations.originals, *(other for others in matches.values() for other in others)}
    unmatched = defaultdict(set)
    for pair in (pair for pair in (*annotations.orphans, *annotations.pairs) if pair.image not in taken):
        unmatched[annotations.stated_name(pair)].add(pair.image)
    pairs = []
    for image, name in names.items():
        others = matches[image] or sorted(unmatched[unicodedata.normalize("NFC", name)])
        pairs.append(Pair(name, image, tuple(mask for other in others for mask in masks[other])))
    return pairs


def _parse_marked(
    flag: str, given: Sequence[object], label: int, annotations: AnnotationSet | None
) -> dict[Any, int]:
    """Map each class name or mask value that --unknown or --void gives to `label`."""
    names, marked = {name_key(name): name for name in (annotations.classes if annotations else ())}, {}
    for text in map(str, given):
        value = None if annotations and annotations.has_shapes else parse_value(text)
        if name_key(text) not in names and (value is None or isinstance(value, str)):
            choices = f"one of {', '.join(names.values())}" if names else "a number, or a colour as R,G,B"
            raise ConfigError(f"{flag} {text} is not understood. Give {choices}.")
        marked[names.get(name_key(text)) or as_value(value)] = label
    return marked


def _try_by_name(annotations: AnnotationSet, spec: MaskSpec, marked: Mapping[Any, int]) -> MaskSpec | None:
    """The spec by class names. None if they do not match because the model learned such masks by value."""
    try:
        return spec_by_name(annotations, spec, marked, _FIX)
    except DataError:
        named = spec.export_names or not all(map(is_placeholder, spec.classes))
        if named or annotations.has_shapes or annotations.originals or any(isinstance(key, str) for key in marked):
            raise
        # A name that does match must agree with the dataset's reading of its value.
        labels = class_labels(annotations, spec.classes, (), {})
        matched = {value: labels[name] for value, name in annotations.values.items() if name and name in labels}
        if any(spec.encoding.labels.get(value, label) != label for value, label in matched.items()):
            raise
    return None


def _is_palette_png(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(26)
    return header.startswith(b"\x89PNG") and header[25:] == b"\3"


def _spec_by_value(path: Path, files: MaskFiles, spec: MaskSpec, marked: Mapping[Any, int]) -> MaskSpec:
    """Read masks as the config's dataset does, unless they could be misread."""
    doubts, count, dataset = list(spec.doubts), len(spec.classes), spec.encoding
    if spec.assumed and not {value for mask in files for value in mask.counts} >= {*range(count)}:
        doubts.append("The run does not say what mask values mean, and these lack some of its class indices.")
    if doubts:
        raise DataError(
            f"{path} would be read by its values. {' '.join(doubts)} Give labels that name their classes, such as "
            "an export or the drafts of `pick`, or predict with a config whose dataset states `mask_values`."
        )
    labels = {**dataset.labels, **marked}
    if not (dataset.by_colour or REST in labels):
        # Beside large values, such as 0 and 128, a 255 may be one more class.
        small = all(isinstance(value, int) and value < max(4 * count, FAR) for value in dataset.labels)
        labels = {value: dataset.ignore_index for value in USUAL_VOID if small or value != 255} | labels
    jpeg = any(mask.suffix.lower() in (".jpg", ".jpeg") for mask in files.paths)
    if jpeg and dataset.has_two_levels and not dataset.soft_edges:
        logger.info("The masks are JPEG, so they are thresholded halfway between their two values.")
    if dataset.has_two_levels and (jpeg or dataset.soft_edges):
        # A third listed value would turn the threshold off.
        spec = spec.with_encoding(labels={**dataset.labels, **marked}, soft_edges=True)
    else:
        spec = spec.with_encoding(labels=labels, void_is_stated=dataset.void_is_stated and 255 in dataset.labels)
    refuse(hidden_foreground(files, spec.encoding, count, marked))
    first = next(iter(files), None)
    if not dataset.by_colour and first and (first.colours or any(map(_is_palette_png, files.paths))):
        refuse(palette_problems(mask for mask in files if not dataset.is_prediction(mask)))
    return spec


def _anomaly_encoding(
    files: MaskFiles, annotations: AnnotationSet | None, marked: Mapping[Any, int], dataset: MaskEncoding
) -> MaskEncoding | None:
    """Map to 0 for known and 1 for unknown, if the labels hold only background beside `marked` and void."""
    by_colour, void = any(isinstance(key, tuple) for key in marked), dataset.ignore_index
    marked = {key: void if label == void else 1 for key, label in marked.items()}
    if annotations and annotations.classes:
        values = {
            v: void if name is None else marked.get(name, marked.get(v, 0))
            for v, name in annotations.values.items()
        }
        known = all(is_background(annotations.values[v] or "") for v, label in values.items() if label == 0)
        return MaskEncoding(values | marked_values(marked), annotations.by_colour, void, True) if known else None
    # For a model of masks of 0 and 255, 255 is a class.
    ignored = {value: void for value in (*USUAL_VOID, *dataset.labels) if dataset.labels.get(value, void) == void}
    labels = ignored | {0: 0} | marked
    contents = (mask.colours.values() if by_colour and mask.colours else mask.counts for mask in files)
    known = all({*values} <= labels.keys() for values in contents)
    return MaskEncoding(labels, by_colour, void, True) if known else None


def _is_copy_of_image(mask: Path, image: Path) -> bool:
    same_bytes = image.is_file() and mask.is_file() and filecmp.cmp(mask, image, shallow=False)
    # A blank tile and its blank mask may well be the same bytes.
    return same_bytes and np.ptp(decode(mask).values.astype(float)) != 0


def _pairs_at(
    path: Path, annotations: AnnotationSet | None, names: Mapping[Path, str], spec: MaskSpec
) -> list[Pair]:
    if annotations:
        return pair_with_annotations(names, annotations)
    return pair_by_path_ending(names, path, spec.endings, spec.folders)


def has_labels(path: Path, names: Mapping[Path, str], spec: MaskSpec) -> bool:
    """Whether any of these images is labelled there."""
    return any(pair.masks for pair in _pairs_at(path, annotations_at(path), names, spec))


def find_labels(
    path: Path,
    names: Mapping[Path, str],
    spec: MaskSpec,
    unknown: Sequence[object] = (),
    void: Sequence[object] = (),
) -> LabelSet:
    """Pair the images with their labels. `unknown` and `void` are the flags' class names or mask values."""
    annotations, count = annotations_at(path), len(spec.classes)
    pairs = _pairs_at(path, annotations, names, spec)
    if not any(pair.masks for pair in pairs):
        raise DataError(f"No file in {path} is named like an input. Give each mask its image's name.")
    for pair in pairs:
        if any(_is_copy_of_image(mask, pair.image) for mask in pair.masks if isinstance(mask, Path)):
            raise DataError(f"{path} holds the image {pair.name} itself. Give --labels the masks, or the export.")
    refuse(shared_masks(pairs))

    files, ignored = MaskFiles(pairs), spec.encoding.ignore_index
    if spec.anomalies and not unknown:
        unknown = [1]
    marked = _parse_marked("--void", void, ignored, annotations)
    # Unknown objects get the first label after the classes that is not void.
    marked |= _parse_marked("--unknown", unknown, count + (count == ignored), annotations)
    if unknown and (encoding := _anomaly_encoding(files, annotations, marked, spec.encoding)):
        logger.info("The labels mark only unknown objects, so classes are not scored.")
        return LabelSet(pairs, replace(spec, encoding=encoding, anomalies=True), files.first)
    spec = replace(spec, anomalies=False)
    from_tool = annotations is not None and annotations.format != "png"
    named = _try_by_name(annotations, spec, marked) if annotations and annotations.classes else None
    drafts = DraftList.read(annotations.root) if annotations else None
    return LabelSet(pairs, named or _spec_by_value(path, files, spec, marked), files.first, from_tool, drafts)
