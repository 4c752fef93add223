"""Cityscapes as it is downloaded."""

from typing import Any

from mmseg.datasets import CityscapesDataset
from mmseg.registry import DATASETS

from mmseg_vbll.datasets.raw_ids import RawIdDataset

_CLASS_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)


@DATASETS.register_module()
class CityscapesLabelIdsDataset(RawIdDataset, CityscapesDataset):
    """Reads the `labelIds` masks, so that no `labelTrainIds` files need to be made."""

    CLASS_IDS = _CLASS_IDS
    VOID_IDS = tuple(raw for raw in range(34) if raw not in _CLASS_IDS)

    def __init__(self, seg_map_suffix: str = "_gtFine_labelIds.png", **kwargs: Any) -> None:
        super().__init__(seg_map_suffix=seg_map_suffix, **kwargs)
