"""What a labelling tool has exported, read in place."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmseg.registry import DATASETS

from mmseg_vbll.datasets.folder import FolderSegDataset
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.annotations import READERS, TITLES, find_export
from mmseg_vbll.files.annotations.matching import encoding_by_name
from mmseg_vbll.files.listing import Pairing


@DATASETS.register_module()
class ExportDataset(FolderSegDataset):
    """One split of the export at `data_root`. Classes are matched by name, so a new export may reorder them.

    Args:
        format: 'coco', 'yolo', 'labelme', 'voc', 'roboflow', or 'png' for drafts as PNG masks.
        split: the export's 'train', 'val' or 'test'. Images of no stated split are in 'train'.
        export_names: each class's name in the export. By default its name in `metainfo`.
        mask_values: given these, masks are read by value, as FolderSegDataset reads them.
        void_values: the export's classes, by name, and any other mask values, that mean "no label".
        **kwargs: FolderSegDataset's arguments.
    """

    def __init__(
        self,
        format: str,
        split: str = "train",
        export_names: Sequence[str] = (),
        mask_values: Sequence[Any] | None = None,
        void_values: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if format not in READERS:
            raise ConfigError(f"format={format!r} is unknown. Choose from {', '.join(READERS)}.")
        classes = list((kwargs.get("metainfo") or {}).get("classes") or ())
        if len(export_names) not in (0, len(classes)):
            raise ConfigError(
                f"export_names has {len(export_names)} names for {len(classes)} classes. Give one each."
            )
        by_name = mask_values is None
        self.format, self.split = format, split
        self.export_names = list(export_names or classes) if by_name else []
        self.void = [tuple(value) if isinstance(value, list) else value for value in void_values or () if by_name]
        super().__init__(mask_values, None if by_name else void_values, **kwargs)

    def _find_pairs(self) -> Pairing:
        if not self.data_root or not (export := find_export(Path(self.data_root), [self.format])):
            raise DataError(
                f"{self.data_root} holds no {TITLES[self.format]}. Put the export there, or set `data_root`."
            )
        if self.split not in export.splits:
            raise DataError(f"{self.data_root} has no {self.split} split. Choose from {', '.join(export.splits)}.")
        if self.export_names:
            if not export.classes:
                raise DataError(f"{self.data_root} names no classes. Add its labelmap.txt, or set `mask_values`.")
            void = dict.fromkeys(self.void, int(self.ignore_index))
            fix = "Run `mmseg-vbll init` again, or list each in the dataset's `export_names` or `void_values`."
            own = encoding_by_name(
                export, self.metainfo["classes"], self.export_names, void, self.ignore_index, fix
            )
            default = self.load_mask.encoding
            self.load_mask.encoding = dataclasses.replace(
                own, soft_edges=default.soft_edges, palette=default.palette
            )
        return export.pairing(self.split)
