"""Choose windows for an image that is too large to be predicted whole, and the blocks that its results come in."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmengine import ConfigDict

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.io.geotiff import TILE
from mmseg_vbll.log import logger
from mmseg_vbll.models.blocks import BlockModel
from mmseg_vbll.models.windows import WindowPlan

# For a config that tests on whole images, and does not say what size it trained on.
_DEFAULT_CROP = (1024, 1024)
# An input slides by itself if it has more pixels than this, and than this many training crops. A Cityscapes
# frame has half as many pixels. The windows then have at least this side.
_WHOLE_PIXELS, _WHOLE_CROPS, _LEAST_WINDOW = 2**22, 4, 512
# A row of windows is held until the next is done. These bound its pixels times the classes, and its width.
_ROW_LOGITS, _LEAST_WIDTH, _MOST_WIDTH = 2**26, 2048, 8192


def _sliding(crop: Sequence[int]) -> ConfigDict:
    return ConfigDict(mode="slide", crop_size=crop, stride=[3 * side // 4 for side in crop])


class Tiling:
    """Sets each network's `test_cfg` from the options, and then completes the plan of each image.

    Args:
        config: the model's, for messages.
        blend: whether windows fade towards their edges, where `test_cfg` does not say.

    Attributes:
        large_test_cfg: the windows for an input of more than `most_whole_pixels`, or None to keep it whole.
    """

    def __init__(self, model: BlockModel, options: PredictOptions, config: object, blend: bool) -> None:
        first = model.networks()[0]
        crop = getattr(first.data_preprocessor, "size", None) or _DEFAULT_CROP
        slides = (first.test_cfg or {}).get("mode") == "slide"
        if options.whole_image and (slides or options.native_size):
            cause = (
                "--native-size slides windows" if options.native_size else f"{config} has test_cfg.mode='slide'"
            )
            raise ConfigError(
                f"{cause}, and so cannot keep images whole. Change that, or leave out --whole-image."
            )
        if options.native_size and not slides:
            first.test_cfg = _sliding(crop)
        blending: dict[str, Any] = dict(blend=True) if blend else {}
        for network in model.networks():
            network.test_cfg = ConfigDict(dict(mode="whole") | blending | dict(network.test_cfg or {}))
        # Attention over a whole image takes time quadratic in its pixels.
        windows = ConfigDict(_sliding([max(side, _LEAST_WINDOW) for side in crop]), **blending)
        self.large_test_cfg = None if options.whole_image or slides or options.native_size else windows
        self.most_whole_pixels = max(_WHOLE_PIXELS, _WHOLE_CROPS * math.prod(crop))
        self._model, self._announced = model, False

    def with_windows(self, plan: WindowPlan, input_size: Sequence[int], source: str) -> WindowPlan:
        """Add windows if the test pipeline's output is too large to be whole, and say so the first time."""
        if not self.large_test_cfg or math.prod(input_size) <= self.most_whole_pixels:
            return plan
        if not self._announced:
            height, width = self.large_test_cfg.crop_size
            logger.info(
                f"{source} is far larger than the training size, at {input_size[1]}×{input_size[0]} pixels. Such "
                f"images are predicted in windows of {width}×{height}. To keep them whole, give --whole-image, or "
                "whole_image=True in Python."
            )
            self._announced = True
        return replace(plan, large_test_cfg=self.large_test_cfg)

    def with_blocks(self, plan: WindowPlan) -> WindowPlan:
        """Blocks end at the edges of GeoTIFF tiles. Windows on their borders run twice, so they are wide."""
        plans, width = [plan.for_network(network) for network in self._model.networks()], plan.size[1]
        if all(each.slides for each in plans):
            rows, columns = plans[0].rows, plans[0].columns
            affordable = _ROW_LOGITS // (self._model.num_classes * rows.extent) * width // columns.length
            spans = math.ceil(width / min(max(affordable, _LEAST_WIDTH), _MOST_WIDTH))
            width = TILE * math.ceil(width / (spans * TILE))
        return replace(plan, block_size=(TILE, width))
