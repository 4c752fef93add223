"""CamVid in the 11-class split of the SegNet tutorial."""

from pathlib import Path
from typing import Any, ClassVar

from mmseg.registry import DATASETS

from mmseg_vbll.datasets.raw_ids import RawIdDataset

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
class CamVidDataset(RawIdDataset):
    """Frames may be PNG or JPEG. Masks hold 0 to 10, and 11 for void."""

    METAINFO: ClassVar[dict[str, Any]] = dict(classes=tuple(_COLOURS), palette=list(_COLOURS.values()))
    CLASS_IDS = tuple(range(11))
    VOID_IDS = (11,)

    def __init__(self, img_suffix: str | None = None, **kwargs: Any) -> None:
        super().__init__(img_suffix=img_suffix, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        if self.img_suffix is None:
            self.img_suffix: str = ".jpg" if any(Path(self.data_prefix["img_path"]).glob("*.jpg")) else ".png"
        return super().load_data_list()
