"""A loaded model with its test pipeline: from an image to its labels and maps."""

import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine import ConfigDict
from mmengine.dataset import Compose
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from mmseg_vbll.datasets.provenance import range_changes
from mmseg_vbll.datasets.settings import is_mask_step, testing_steps
from mmseg_vbll.datasets.transforms import as_loaded, image_loader, with_our_loaders
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.evaluation.pixels import read_pixels
from mmseg_vbll.files.decoding import decode
from mmseg_vbll.files.images import ValueRange, check_value_range, to_rgb
from mmseg_vbll.loading.reading import load_model
from mmseg_vbll.models import UncertaintyDepthEstimator, UncertaintyEncoderDecoder
from mmseg_vbll.models.samples import set_fields
from mmseg_vbll.models.tiling.windows import LEAST_SIDE

# For a config that tests on whole images, and does not say what size it trained on.
_WINDOW = (1024, 1024)


def _with_softmax_maps(sample: SegDataSample) -> SegDataSample:
    bands = [(pixels.maps["total"], pixels.confidence) for pixels in read_pixels(sample.to_dict())]
    total, confidence = (torch.cat(parts)[None] for parts in zip(*bands, strict=True))
    return set_fields(sample, dict(total_entropy=total, confidence=confidence))


class Predictor:
    """`read` and `run` are apart so that they can work side by side. The options are those of `predict`."""

    def __init__(
        self,
        config: str | Path,
        checkpoint: str | Path,
        *,
        native_size: bool = False,
        value_range: ValueRange = None,
        bfloat16: bool = False,
        compiled: bool = False,
        device: str | None = None,
    ) -> None:
        check_value_range(value_range)
        self.model = model = load_model(config, checkpoint, device, any_kind=True)
        self.is_plain = not isinstance(model, UncertaintyEncoderDecoder | UncertaintyDepthEstimator)
        if not self.is_plain:
            model.bfloat16, model.compiled = model.bfloat16 or bfloat16, model.compiled or compiled
        elif bfloat16 or compiled:
            raise ConfigError(
                f"{config} is a plain model, for which there is no bfloat16 or compiled path. Fit it."
            )
        elif not model.data_preprocessor.test_cfg:
            model.data_preprocessor.test_cfg = dict(size=(LEAST_SIDE, LEAST_SIDE))
        steps = [step for step in testing_steps(model.cfg) if not is_mask_step(step)]
        if native_size:
            steps = [step for step in steps if "Resize" not in str(step["type"])]
            if (model.test_cfg or {}).get("mode") != "slide":
                # Attention over a whole image would take time in proportion to the square of its pixels.
                crop = getattr(model.data_preprocessor, "size", None) or _WINDOW
                model.test_cfg = ConfigDict(mode="slide", crop_size=crop, stride=[3 * side // 4 for side in crop])
        self._load, *others = Compose(with_our_loaders(steps)).transforms
        self._prepare, self._our_loader = Compose(others), image_loader([self._load])
        if value_range is not None:
            self._need_our_loader("--value-range").value_range = value_range
        self.value_range = self._our_loader.value_range if self._our_loader else None
        self._settings = [model.cfg.model, steps, native_size, self.value_range, bfloat16, model.dataset_meta]
        if value_range is None:
            for change in range_changes(model.checkpoint_meta, self.value_range):
                print(f"Warning: {change}", file=sys.stderr)

    def _need_our_loader(self, what: str) -> Any:
        if self._our_loader is None:
            raise ConfigError(
                f"{self.model.cfg.filename} loads images in a way of its own, so {what} cannot be used. "
                "Start its test pipeline with a plain LoadImageFromFile."
            )
        return self._our_loader

    def fingerprint(self, *more: Any) -> str:
        """Changes with the weights, and with every setting that changes a result."""
        digest = hashlib.sha256(json.dumps([self._settings, more], default=str).encode())
        for values in self.model.state_dict().values():
            digest.update(values.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def read(self, image: Path | np.ndarray, load_mask: Callable[[dict], dict] | None = None) -> dict[str, Any]:
        """Takes a file, or H×W or H×W×3 RGB values."""
        source = "The array" if isinstance(image, np.ndarray) else image
        try:
            if isinstance(image, np.ndarray):
                as_floats = self._need_our_loader("an array").to_float32
                loaded = as_loaded(to_rgb(image, self.value_range, source), as_floats)
            else:
                if self._our_loader is None:
                    decode(image)  # OpenCV would fill in a truncated file, and drop later pages.
                loaded = self._load(dict(img_path=str(image)))
            mask = load_mask(loaded)["gt_seg_map"] if load_mask else None
            packed: dict[str, Any] = self._prepare(loaded)
        except AssertionError as error:  # mmcv's way to report a format that OpenCV lacks
            raise DataError(f"{source} cannot be loaded by the config's pipeline. Save it as PNG.") from error
        except cv2.error as error:
            raise DataError(f"{source} fails in the config's pipeline ({error.err}). Check its size.") from error
        if mask is not None:
            packed["mask"] = torch.from_numpy(mask.astype(np.int32))[None]
        return packed

    @torch.no_grad()
    def run(self, packed: dict[str, Any], keep_logits: bool = False) -> SegDataSample:
        """Takes what `read` returned, and empties it to free the memory."""
        mask, source = packed.pop("mask", None), packed["data_samples"].get("img_path", "The array")
        batch = self.model.data_preprocessor({key: [packed.pop(key)] for key in list(packed)})
        try:
            if self.is_plain:
                sample = _with_softmax_maps(self.model.predict(**batch)[0])
            else:
                sample = self.model.predict(**batch, keep_logits=keep_logits)[0]
        except RuntimeError as error:
            if getattr(self.model, "compiled", False) and isinstance(
                error, torch._dynamo.exc.BackendCompilerFailed
            ):
                raise ConfigError(
                    f"torch.compile failed ({error}). Install a C++ compiler, or do without."
                ) from error
            height, width = batch["inputs"].shape[2:]
            raise DataError(
                f"{source} fails in the model at {width}×{height} pixels ({error}). Resize it first."
            ) from error
        if mask is not None:
            sample.gt_sem_seg = PixelData(data=mask)
        return sample
