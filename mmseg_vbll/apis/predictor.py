"""A loaded model with its test pipeline: from an image file to its labels and maps."""

from pathlib import Path
from typing import Any

import cv2
import torch
from mmengine import ConfigDict
from mmengine.dataset import Compose
from mmseg.structures import SegDataSample

from mmseg_vbll.apis.inputs import check_image
from mmseg_vbll.apis.loading import load_model
from mmseg_vbll.engine.labelled_images import is_mask_step, testing_steps
from mmseg_vbll.errors import ConfigError, DataError

# For a config that tests on whole images, and does not say what size it trained on.
_WINDOW = (1024, 1024)


class Predictor:
    """`read` and `run` are apart so that they can work side by side. The options are those of `predict`."""

    def __init__(
        self,
        config: str | Path,
        checkpoint: str | Path,
        *,
        native_size: bool = False,
        bfloat16: bool = False,
        compiled: bool = False,
        device: str | None = None,
    ) -> None:
        self.model = model = load_model(config, checkpoint, device)
        model.bfloat16, model.compiled = model.bfloat16 or bfloat16, model.compiled or compiled
        steps = [step for step in testing_steps(model.cfg) if not is_mask_step(step)]
        if native_size:
            steps = [step for step in steps if "Resize" not in str(step["type"])]
            if (model.test_cfg or {}).get("mode") != "slide":
                # Attention over a whole image would take time in proportion to the square of its pixels.
                crop = getattr(model.data_preprocessor, "size", None) or _WINDOW
                model.test_cfg = ConfigDict(mode="slide", crop_size=crop, stride=[3 * side // 4 for side in crop])
        self._pipeline = Compose(steps)

    def read(self, path: Path) -> dict[str, Any]:
        check_image(path)
        try:
            return self._pipeline(dict(img_path=str(path)))
        except AssertionError as error:  # mmcv's way to report a format that OpenCV lacks
            raise DataError("The config's pipeline cannot load it. Save it as PNG or JPEG.") from error
        except cv2.error as error:
            raise DataError(
                f"OpenCV failed on it in the config's pipeline ({error.err}). Check its size."
            ) from error

    def run(self, packed: dict[str, Any], probs: bool = False) -> SegDataSample:
        """Takes what `read` returned, and empties it to free the memory."""
        batch = self.model.data_preprocessor({key: [packed.pop(key)] for key in list(packed)})
        try:
            return self.model.predict(**batch, keep_logits=probs)[0]
        except RuntimeError as error:
            if self.model.compiled and isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
                raise ConfigError(
                    f"torch.compile failed ({error}). Install a C++ compiler, or do without."
                ) from error
            height, width = batch["inputs"].shape[2:]
            raise DataError(
                f"The model failed on it at {width}×{height} pixels ({error}). Resize it in the test pipeline."
            ) from error
