"""Built-in classes and colours: CamVid's, Cityscapes', SegmentMeIfYouCan's, and a palette for any other data."""

from collections.abc import Sequence
from typing import Any, ClassVar

from matplotlib import colormaps
from mmseg.datasets import CityscapesDataset
from mmseg.registry import DATASETS

from mmseg_vbll.datasets.folder import FolderSegDataset
from mmseg_vbll.errors import DataError
from mmseg_vbll.io.listing import Pair
from mmseg_vbll.labels.spec import CITYSCAPES_IDS

_CAMVID_COLOURS = {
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
    """The SegNet tutorial's 11 classes. Frames may be PNG or JPEG. Masks hold 0 to 10, and 11 for void."""

    METAINFO: ClassVar[dict[str, Any]] = dict(
        classes=tuple(_CAMVID_COLOURS), palette=list(_CAMVID_COLOURS.values())
    )

    def __init__(self, void_values: Sequence[int] = (11,), **kwargs: Any) -> None:
        super().__init__(void_values=void_values, **kwargs)


@DATASETS.register_module()
class CityscapesLabelIdsDataset(FolderSegDataset):
    """Cityscapes as it is downloaded. It reads the `labelIds` masks, and needs no `labelTrainIds` files."""

    METAINFO = CityscapesDataset.METAINFO
    SETTINGS: ClassVar[dict[str, Any]] = dict(
        img_suffix="_leftImg8bit",
        seg_map_suffix="_gtFine_labelIds",
        mask_values=CITYSCAPES_IDS,
        void_values=[raw for raw in range(34) if raw not in CITYSCAPES_IDS],
    )

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**self.SETTINGS | kwargs)


@DATASETS.register_module()
class SegmentMeIfYouCanDataset(FolderSegDataset):
    """Road scenes with objects of no Cityscapes class (Chan, Lis et al., 2021).

    It has the images of one track whose masks are public. Score them with `UncertaintyMetric(anomaly_masks=True)`.
    """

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


def distinct_colours(count: int) -> list[list[int]]:
    """Return an RGB colour for each of `count` classes that have none."""
    if count <= 20:
        # Its colours come in pairs of dark and light.
        colours = [colormaps["tab20"](index) for index in [*range(0, 20, 2), *range(1, 20, 2)][:count]]
    else:
        # Steps of the golden ratio keep neighbouring classes far apart.
        colours = [colormaps["turbo"](index * 0.618 % 1) for index in range(count)]
    return [[round(255 * part) for part in colour[:3]] for colour in colours]
