"""Cityscapes as it is downloaded."""

from typing import Any, ClassVar

from mmseg.datasets import CityscapesDataset
from mmseg.registry import DATASETS

from mmseg_vbll.datasets.folder import FolderSegDataset
from mmseg_vbll.labels.spec import CITYSCAPES_IDS


@DATASETS.register_module()
class CityscapesLabelIdsDataset(FolderSegDataset):
    """Reads the `labelIds` masks, so that no `labelTrainIds` files need to be made."""

    METAINFO = CityscapesDataset.METAINFO
    SETTINGS: ClassVar[dict[str, Any]] = dict(
        img_suffix="_leftImg8bit",
        seg_map_suffix="_gtFine_labelIds",
        mask_values=CITYSCAPES_IDS,
        void_values=[raw for raw in range(34) if raw not in CITYSCAPES_IDS],
    )

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**self.SETTINGS | kwargs)
