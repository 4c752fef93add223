"""A dataset that reads a labelling tool's export in place."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmseg.registry import DATASETS

from mmseg_vbll.datasets.folder import FolderSegDataset
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations import READERS, TITLES, UNDRAWN, find_annotations
from mmseg_vbll.io.listing import Pairing
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.labels.by_name import spec_by_name


@DATASETS.register_module()
class ExportDataset(FolderSegDataset):
    """One split of the export at `data_root`. Classes are matched by name, so a new export may reorder them.

    Args:
        format: 'coco', 'yolo', 'labelme', 'voc', 'roboflow', 'answers', or 'png' for drafts as PNG masks.
        split: the export's 'train', 'val' or 'test'. Images of no stated split are in 'train'.
        export_names: each class's name in the export. By default its name in `metainfo`.
        mask_values: given these, masks are read by value, as FolderSegDataset reads them.
        void_values: the export's classes, by name, and any other mask values, that mean "no label".
        images: a folder in which to find the images that the export lacks.
        undrawn: what no shape covers is 'background' or 'void'. With 'void-beside-strokes', it is void only in
            the images that have a point or a line.
        **kwargs: FolderSegDataset's arguments.
    """

    def __init__(
        self,
        format: str,
        split: str = "train",
        export_names: Sequence[str] = (),
        mask_values: Sequence[Any] | None = None,
        void_values: Sequence[Any] | None = None,
        images: str | None = None,
        undrawn: str = "background",
        **kwargs: Any,
    ) -> None:
        if format not in READERS:
            raise ConfigError(f"format={format!r} is unknown. Choose from {', '.join(READERS)}.")
        self.format, self.split, self.images = format, split, Path(images).absolute() if images else None
        if undrawn not in UNDRAWN:
            raise ConfigError(f"undrawn={undrawn!r} is unknown. Choose from {', '.join(UNDRAWN)}.")
        self.by_name, self.undrawn = mask_values is None, undrawn
        self.void: list[Any] = []
        if self.by_name:
            export_names = export_names or (kwargs.get("metainfo") or {}).get("classes") or ()
            self.void = [tuple(value) if isinstance(value, list) else value for value in void_values or ()]
        super().__init__(mask_values, None if self.by_name else void_values, export_names=export_names, **kwargs)

    def _find_pairs(self) -> tuple[Pairing, MaskSpec]:
        if not self.data_root or not (
            annotations := find_annotations(Path(self.data_root), [self.format], self.images)
        ):
            raise DataError(
                f"{self.data_root} holds no {TITLES[self.format]}. Put the export there, or set `data_root`."
            )
        if self.split not in annotations.splits:
            raise DataError(
                f"{self.data_root} has no {self.split} split. Choose from {', '.join(annotations.splits)}."
            )
        annotations.set_undrawn(self.undrawn)
        if not self.by_name:
            return annotations.pairing(self.split), self.spec
        if not annotations.classes:
            raise DataError(f"{self.data_root} names no classes. Add its labelmap.txt, or set `mask_values`.")
        void = dict.fromkeys(self.void, int(self.ignore_index))
        fix = "Run `mmseg-vbll init` again, or list each in the dataset's `export_names` or `void_values`."
        spec = spec_by_name(annotations, replace(self.spec, assumed=True), void, fix)
        return annotations.pairing(self.split), spec.with_encoding(soft_edges=self.spec.encoding.soft_edges)
