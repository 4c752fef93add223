"""Cityscapes as it is downloaded."""

from typing import Any, ClassVar

from mmseg.datasets import CityscapesDataset
from mmseg.registry import DATASETS

from mmseg_vbll.datasets.folder import FolderSegDataset

_CLASS_IDS = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]


@DATASETS.register_module()
class CityscapesLabelIdsDataset(FolderSegDataset):
    """Reads the `labelIds` masks, so that no `labelTrainIds` files need to be made."""

    METAINFO = CityscapesDataset.METAINFO
    SETTINGS: ClassVar[dict[str, Any]] = dict(
        img_suffix="_leftImg8bit",
        seg_map_suffix="_gtFine_labelIds",
        mask_values=_CLASS_IDS,
        void_values=[raw for raw in range(34) if raw not in _CLASS_IDS],
    )

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**self.SETTINGS | kwargs)
