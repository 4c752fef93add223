"""What `--labels` names, a folder of masks or an export, and what its values mean to a model."""

import filecmp
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations import find_export
from mmseg_vbll.io.annotations.class_files import parse_value
from mmseg_vbll.io.annotations.export import AnnotationSet
from mmseg_vbll.io.annotations.names import is_background, name_key
from mmseg_vbll.io.decoding import Decoded, decode, is_georeferenced
from mmseg_vbll.io.geotiff import check_same_grid
from mmseg_vbll.io.listing import Pair, PathIndex, pair_by_path_ending
from mmseg_vbll.io.masks import REST, as_value
from mmseg_vbll.labels.drafts import export_spec
from mmseg_vbll.labels.encoding import USUAL_VOID, MaskEncoding
from mmseg_vbll.labels.mask_file import Mask, MaskFiles
from mmseg_vbll.labels.matching import class_labels, is_placeholder, pair_with_export
from mmseg_vbll.labels.palettes import palette_problems
from mmseg_vbll.labels.problems import refuse
from mmseg_vbll.labels.reader import only_mask, read_mask_of, shared_masks
from mmseg_vbll.labels.soft_edges import FAR, with_edges
from mmseg_vbll.labels.spec import MaskSpec
from mmseg_vbll.labels.void import hidden_foreground

_FIX = (
    "Rename the classes in the config to match. Or name those that the model lacks with --unknown, to score them "
    "as unknown objects, or with --void, to leave them out."
)


@dataclass(frozen=True)
class LabelSet:
    """A pair for each image, and how its labels are read.

    `decoded` has masks that need not be decoded again. `from_tool` is false for plain masks, and drafts as PNG.
    """

    pairs: list[Pair]
    spec: MaskSpec
    decoded: dict[object, Mask]
    from_tool: bool = False

    @property
    def labelled(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.masks]

    def read(
        self, pair: Pair, size: Sequence[int], valid: np.ndarray | None = None, image: Decoded | None = None
    ) -> np.ndarray:
        """H×W labels, which are void where the image is not `valid`. Raises DataError if they are unusable."""
        source = only_mask(pair)
        spec, located = self.spec.for_file(source), image.georeferenced if image else is_georeferenced(pair.image)
        # Masks that lie upright can do without the image.
        if not (image or located or spec.orientation == "upright") and (spec.orientation or pair.image.is_file()):
            image = decode(pair.image)
        early = self.decoded.pop(source, None) if isinstance(source, Path) else None
        turn = image.orientation if image else 1
        mask = read_mask_of(pair.image, early or source, size, turn, spec.orientation, valid)
        if located and isinstance(source, Path):
            check_same_grid(pair.image, source)
        return spec.encoding.apply(replace(mask, content=with_edges(mask)) if spec.encoding.soft_edges else mask)


def export_at(path: Path) -> AnnotationSet | None:
    """The export that `--labels` names, or None for a folder of masks."""
    export = find_export(path)
    if not (export or path.is_dir()):
        raise DataError(f"{path} is not a folder, nor COCO's JSON or YOLO's YAML. Give --labels one of those.")
    if export and export.has_shapes and path.is_dir():
        # As in `init`, masks come before the shapes that they were made from.
        labelled = PathIndex(pair.image for pair in export.pairs)
        in_mask_folders = (
            f for f in export.unlabelled if re.search("mask|label|ann|gt", os.path.relpath(f.parent, path), re.I)
        )
        if any(labelled.find(file.stem.removesuffix("_mask")) for file in in_mask_folders):
            return None
    return export


def _marked(flag: str, given: Sequence[object], label: int, export: AnnotationSet | None) -> dict[Any, int]:
    """Parse the names or values of --unknown or --void."""
    names, marked = {name_key(name): name for name in (export.classes if export else ())}, {}
    for text in map(str, given):
        value = None if export and export.has_shapes else parse_value(text)
        if name_key(text) not in names and (value is None or isinstance(value, str)):
            choices = f"one of {', '.join(names.values())}" if names else "a number, or a colour as R,G,B"
            raise ConfigError(f"{flag} {text} is not understood. Give {choices}.")
        marked[names.get(name_key(text)) or as_value(value)] = label
    return marked


def _by_name(export: AnnotationSet, spec: MaskSpec, marked: Mapping[Any, int]) -> MaskSpec | None:
    """Returns None for a model that learned such masks by value, and has no names of its own for them."""
    try:
        return export_spec(export, spec, marked, _FIX)
    except DataError:
        named = spec.export_names or not all(map(is_placeholder, spec.classes))
        if named or export.has_shapes or export.originals or any(isinstance(key, str) for key in marked):
            raise
        labels, own = class_labels(export, spec.classes, (), {}), spec.encoding.labels
        if any(own.get(value, labels[n]) != labels[n] for value, n in export.values.items() if n and n in labels):
            raise
    return None


def _is_palette_png(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(26)
    return header.startswith(b"\x89PNG") and header[25:] == b"\3"


def _by_value(path: Path, files: MaskFiles, spec: MaskSpec, marked: Mapping[Any, int]) -> MaskSpec:
    """Read masks as the config's dataset does, unless they could be misread."""
    doubts, count, usual = list(spec.doubts), len(spec.classes), spec.encoding
    if spec.assumed and not {value for mask in files for value in mask.counts} >= {*range(count)}:
        doubts.append("The run does not say what mask values mean, and these lack some of its class indices.")
    if doubts:
        raise DataError(
            f"{path} would be read by its values. {' '.join(doubts)} Give labels that name their classes, such as "
            "an export or the drafts of `pick`, or predict with a config whose dataset states `mask_values`."
        )
    labels = {**usual.labels, **marked}
    if not (usual.by_colour or REST in labels):
        small = all(isinstance(value, int) and value < max(4 * count, FAR) for value in usual.labels)
        labels = {value: usual.ignore_index for value in USUAL_VOID if small or value != 255} | labels
    jpeg = any(mask.suffix.lower() in (".jpg", ".jpeg") for mask in files.paths)
    if jpeg and usual.has_two_levels and not usual.soft_edges:
        print("The masks are JPEG, so they are thresholded halfway between their two values.", file=sys.stderr)
    if usual.has_two_levels and (jpeg or usual.soft_edges):
        # A third listed value would turn the threshold off.
        spec = spec.with_encoding(labels={**usual.labels, **marked}, soft_edges=True)
    else:
        spec = spec.with_encoding(labels=labels, void_is_stated=usual.void_is_stated and 255 in usual.labels)
    refuse(hidden_foreground(files, spec.encoding, count, marked))
    first = next(iter(files), None)
    if not usual.by_colour and first and (first.colours or any(map(_is_palette_png, files.paths))):
        refuse(palette_problems(mask for mask in files if not usual.is_prediction(mask)))
    return spec


def _anomaly_encoding(
    files: MaskFiles, export: AnnotationSet | None, marked: Mapping[Any, int], usual: MaskEncoding
) -> MaskEncoding | None:
    """For labels that hold only 0, or the background, beside unknown objects and void."""
    by_colour, void = any(isinstance(key, tuple) for key in marked), usual.ignore_index
    own = {key: void if label == void else 1 for key, label in marked.items()}
    if export and export.classes:
        values = {v: void if name is None else own.get(name, own.get(v, 0)) for v, name in export.values.items()}
        known = all(is_background(export.values[v] or "") for v, label in values.items() if label == 0)
        extra = {key: label for key, label in own.items() if not isinstance(key, str)}
        return MaskEncoding(values | extra, export.by_colour, void, True) if known else None
    # For a model of masks of 0 and 255, 255 is a class.
    ignored = {value: void for value in (*USUAL_VOID, *usual.labels) if usual.labels.get(value, void) == void}
    labels = ignored | {0: 0} | own
    found = (mask.colours.values() if by_colour and mask.colours else mask.counts for mask in files)
    return MaskEncoding(labels, by_colour, void, True) if all({*own} <= labels.keys() for own in found) else None


def find_labels(
    path: Path,
    names: Mapping[Path, str],
    spec: MaskSpec,
    unknown: Sequence[object] = (),
    void: Sequence[object] = (),
) -> LabelSet:
    """Pair the images with their labels. `unknown` and `void` are the flags' class names or mask values."""
    export, count = export_at(path), len(spec.classes)
    pairs = (
        pair_with_export(names, export) if export else pair_by_path_ending(names, path, spec.endings, spec.folders)
    )
    if not any(pair.masks for pair in pairs):
        raise DataError(f"No file in {path} is named like an input. Give each mask its image's name.")
    for pair, mask in ((own, mask) for own in pairs for mask in own.masks if isinstance(mask, Path)):
        # A blank tile and its blank mask may well be the same bytes.
        same = pair.image.is_file() and mask.is_file() and filecmp.cmp(mask, pair.image, shallow=False)
        if same and np.ptp(decode(mask).values.astype(float)) != 0:
            raise DataError(f"{path} holds the image {pair.name} itself. Give --labels the masks, or the export.")
    refuse(shared_masks(pairs))

    files, ignored = MaskFiles(pairs), spec.encoding.ignore_index
    unknown = unknown or [1] * spec.anomalies
    marked = _marked("--void", void, ignored, export)
    marked |= _marked("--unknown", unknown, count + (count == ignored), export)
    if unknown and (encoding := _anomaly_encoding(files, export, marked, spec.encoding)):
        print("The labels mark only unknown objects, so classes are not scored.", file=sys.stderr)
        return LabelSet(pairs, replace(spec, encoding=encoding, anomalies=True), files.first)
    spec = replace(spec, anomalies=False)
    from_tool = export is not None and export.format != "png"
    named = _by_name(export, spec, marked) if export and export.classes else None
    return LabelSet(pairs, named or _by_value(path, files, spec, marked), files.first, from_tool)
