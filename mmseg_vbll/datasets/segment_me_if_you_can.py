"""SegmentMeIfYouCan (Chan, Lis et al., 2021): road scenes with objects of no Cityscapes class."""

from typing import Any, ClassVar

from mmseg.registry import DATASETS

from mmseg_vbll.datasets.folder import FolderSegDataset
from mmseg_vbll.errors import DataError
from mmseg_vbll.io.listing import Pair


@DATASETS.register_module()
class SegmentMeIfYouCanDataset(FolderSegDataset):
    """The images of one track whose masks are public. Score them with `UncertaintyMetric(anomaly_masks=True)`."""

    METAINFO: ClassVar[dict[str, Any]] = dict(classes=("known", "unknown"), palette=[[0, 0, 0], [255, 102, 0]])
    SETTINGS: ClassVar[dict[str, Any]] = dict(
        data_prefix=dict(img_path="images", seg_map_path="labels_masks"),
        seg_map_suffix="_labels_semantic",
        void_values=[255],
    )

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**self.SETTINGS | kwargs)

    def _select(self, pairs: list[Pair]) -> list[Pair]:
        labelled = [pair for pair in super()._select(pairs) if pair.masks]
        if pairs and not labelled:
            raise DataError(
                f"{self.data_prefix['seg_map_path']} has no mask named like an image and ending in "
                f"{self.seg_map_suffix!r}. Correct the dataset's `data_prefix` or `seg_map_suffix`."
            )
        return labelled
