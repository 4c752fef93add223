"""CamVid in the 11-class split of the SegNet tutorial."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mmseg.registry import DATASETS

from mmseg_vbll.datasets.folder import FolderSegDataset

_COLOURS = {
    "sky": [128, 128, 128],
    "building": [128, 0, 0],
    "pole": [192, 192, 128],
    "road": [128, 64, 128],
    "pavement": [60, 40, 222],
    "tree": [128, 128, 0],
    "sign": [192, 128, 128],
    "fence": [64, 64, 128],
    "car": [64, 0, 128],
    "pedestrian": [64, 64, 0],
    "bicyclist": [0, 128, 192],
}


@DATASETS.register_module()
class CamVidDataset(FolderSegDataset):
    """Frames may be PNG or JPEG. Masks hold 0 to 10, and 11 for void."""

    METAINFO: ClassVar[dict[str, Any]] = dict(classes=tuple(_COLOURS), palette=list(_COLOURS.values()))

    def __init__(self, void_values: Sequence[int] = (11,), **kwargs: Any) -> None:
        super().__init__(void_values=void_values, **kwargs)
