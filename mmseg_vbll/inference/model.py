"""A loaded model, together with its config and the way its data is read."""

import functools
import hashlib
import itertools
import json
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmengine import Config, ConfigDict
from mmseg.structures import SegDataSample
from tqdm import tqdm

from mmseg_vbll.datasets.provenance import META_KEY, trained_format
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.inference.class_names import dataset_meta_of
from mmseg_vbll.inference.data import DataSettings, InputImage
from mmseg_vbll.inference.mask_format import mask_spec_of
from mmseg_vbll.inference.memory import wrap_memory_errors
from mmseg_vbll.inference.pipeline import ImagePipeline
from mmseg_vbll.inference.plain import plain_blocks, plain_fields
from mmseg_vbll.inference.reading import build_trained_model, choose_device, read_checkpoint, read_config
from mmseg_vbll.inference.scaling import Scaling
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.models import UncertaintyDepthEstimator, UncertaintyEncoderDecoder
from mmseg_vbll.models.samples import set_fields
from mmseg_vbll.models.tiling.bands import Band
from mmseg_vbll.models.tiling.windows import LEAST_SIDE

# For a config that tests on whole images, and does not say what size it trained on.
_WINDOW = (1024, 1024)
# An input slides by itself if it has more pixels than this, and than this many training crops. A Cityscapes
# frame has half as many pixels. The windows then have at least this side.
_WHOLE_PIXELS, _WHOLE_CROPS, _LEAST_WINDOW = 2**22, 4, 512
_DEPTH_MAPS = ("depth", "aleatoric_std", "epistemic_std")


def _sliding(crop: Any) -> ConfigDict:
    return ConfigDict(mode="slide", crop_size=crop, stride=[3 * side // 4 for side in crop])


def _without(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != key}


class LoadedModel:
    """A model with its weights, and how its data is read. Predict with `predict(pack(data.read(path)))`.

    Args:
        model: a segmentor that holds its weights and is on its device.
        cfg: the config that it was built from.
        meta: its checkpoint's `meta`.
        source: that checkpoint's name, for messages.
        maps: optional maps to add, by name. This and the other options are those of `apis.predict`.

    Attributes:
        data: its classes, palette and image format.
        pipeline: its test pipeline.
        scaling: the scale of each input.
        automatic_windows: the `test_cfg` for an input of more than `most_whole_pixels`, or None to keep it whole.
        is_plain: whether it has no Bayesian head.
        added_maps: those of `maps` that it would not give anyway.
    """

    def __init__(
        self,
        model: Any,
        cfg: Config,
        meta: Mapping[str, Any],
        source: object = "The checkpoint",
        *,
        maps: Collection[str] = (),
        scale: float | None = None,
        native_size: bool = False,
        whole_image: bool = False,
        bfloat16: bool = False,
        compiled: bool = False,
        **reading: Any,
    ) -> None:
        self.model, self.cfg, self.meta = model, cfg, meta
        is_depth = isinstance(model, UncertaintyDepthEstimator)
        self.is_plain = not (is_depth or isinstance(model, UncertaintyEncoderDecoder))
        self.pipeline = pipeline = ImagePipeline(cfg, native_size, **reading)
        self.scaling = Scaling(meta.get(META_KEY, {}).get("scale"), scale, pipeline.fixes_size, native_size)
        # NYU's classes are kinds of room, which a depth model does not predict.
        classes = {} if is_depth else dataset_meta_of(cfg, meta, max(model.num_classes, 2), source)
        pipeline.image_format = trained_format(meta, cfg, source, pipeline.image_format, pipeline.reading)
        self.data = DataSettings(classes, pipeline.image_format, pipeline.custom_loader)

        if not self.is_plain:
            model.bfloat16, model.compiled = model.bfloat16 or bfloat16, model.compiled or compiled
        elif bfloat16 or compiled:
            raise ConfigError(f"{cfg.filename} is a plain model. For --bfloat16 or --compile, `fit` it first.")
        elif not model.data_preprocessor.test_cfg:
            model.data_preprocessor.test_cfg = dict(size=(LEAST_SIDE, LEAST_SIDE))
        # Attention over a whole image takes time quadratic in its pixels.
        crop = getattr(model.data_preprocessor, "size", None) or _WINDOW
        slides = (model.test_cfg or {}).get("mode") == "slide"
        if whole_image and (slides or native_size):
            cause = "--native-size slides windows" if native_size else f"{cfg.filename} has test_cfg.mode='slide'"
            raise ConfigError(
                f"{cause}, and so cannot keep images whole. Change that, or leave out --whole-image."
            )
        if native_size and not slides:
            model.test_cfg = _sliding(crop)
        # Runs and rules of a checkpoint that has no record were made with mmseg's equal weights.
        blend = dict(blend=True) if self.scaling.record else {}
        for network in self.networks:
            network.test_cfg = ConfigDict(dict(mode="whole") | blend | dict(network.test_cfg or {}))
        windows = ConfigDict(_sliding([max(side, _LEAST_WINDOW) for side in crop]), **blend)
        self.automatic_windows = None if whole_image or slides or native_size else windows
        self.most_whole_pixels, self._said_so = max(_WHOLE_PIXELS, _WHOLE_CROPS * math.prod(crop)), False
        self.added_maps = self._add_maps([maps] if isinstance(maps, str) else maps)
        self._native_size, self._bfloat16, self._whole_image = native_size, bfloat16, whole_image

    @classmethod
    def load(
        cls, config: str | Path | Config, checkpoint: str | Path, device: str | None = None, **options: Any
    ) -> "LoadedModel":
        """Build a config's model, Bayesian or plain, with a checkpoint's weights."""
        cfg = config if isinstance(config, Config) else read_config(config)
        saved = read_checkpoint(checkpoint)
        model = build_trained_model(cfg, saved["state_dict"], checkpoint).to(choose_device(device))
        return cls(model, cfg, saved["meta"], checkpoint, **options)

    @property
    def networks(self) -> list[Any]:
        return self.model.networks() if hasattr(self.model, "networks") else [self.model]

    def _add_maps(self, names: Collection[str]) -> list[str]:
        if isinstance(self.model, UncertaintyEncoderDecoder):
            default = self.model.map_names()
            self.model.add_maps(names)
        else:
            default = ["total", "confidence"] if self.is_plain else list(_DEPTH_MAPS)
            offered = [*default, "max_logit"] if self.is_plain and self.model.out_channels > 1 else default
            if lacking := [name for name in names if name not in offered]:
                fix = " `mmseg-vbll fit` adds the others." if self.is_plain else ""
                raise ConfigError(
                    f"{self.cfg.filename} gives no `{lacking[0]}` map. Choose from {', '.join(offered)}.{fix}"
                )
        return sorted({*names} - {*default})

    @functools.cached_property
    def masks(self) -> MaskSpec:
        """What its masks' values mean. Only this needs the config's dataset to be buildable."""
        return mask_spec_of(self.cfg, self.data.meta, self.meta)

    def fingerprint(self, *more: Any) -> str:
        """A hash of the weights, and of every setting that changes a result.

        Stored runs hold it, so a new setting may enter only where it is not at its default.
        """
        return self._hash(self.data.meta, self.pipeline.steps, self.pipeline.reading, self.added_maps, more)

    def prediction_id(self) -> str:
        """The same without the optional maps, and without names and colours. A rule is tied to it."""
        steps = [_without(step, "picture_bands") for step in self.pipeline.steps]
        return self._hash(None, steps, _without(self.pipeline.reading, "picture_bands"))

    def has_id(self, stored: str, run: Mapping[str, Any]) -> bool:
        """Whether `stored` is this model's id. `run` is the run.json that came with it, or empty.

        The ids of version 0.1.0 took in names and colours, so those of the run and of the checkpoint are tried.
        """
        if stored == self.prediction_id():
            return True
        own, pictures = _without(self.data.meta, "background"), run.get("settings", {}).get("picture_bands")
        looks = (own, self.meta.get("dataset_meta") or {}, run)
        metas = [own | {key: look[key] for key in ("classes", "palette") if look.get(key)} for look in looks]
        plain = _without(self.pipeline.reading, "picture_bands")
        readings = [self.pipeline.reading, plain, plain | (dict(picture_bands=pictures) if pictures else {})]
        tried = {json.dumps(pair, default=str): pair for pair in itertools.product(metas, readings)}
        return any(stored == self._hash(meta, self.pipeline.steps, reading) for meta, reading in tried.values())

    def _hash(
        self, classes: Any, steps: Any, reading: Mapping[str, Any], maps: Sequence[str] = (), more: Any = ()
    ) -> str:
        value_range, scale = self.pipeline.image_format.value_range, self.scaling.setting
        settings = [self.cfg.model, steps, self._native_size, value_range, self._bfloat16, classes]
        settings += ["whole_image"] * self._whole_image + [*maps] + ["unpadded"] * self.pipeline.pads
        settings += [json.dumps(item) for item in sorted(_without(reading, "value_range").items())]
        settings += [dict(scale=scale)] if scale else []
        digest = hashlib.sha256(json.dumps([settings, more], default=str).encode())
        for values in self.model.state_dict().values():
            digest.update(values.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def choose_windows(self, sample: SegDataSample, input_size: Any) -> None:
        """Give the sample `windows` if its input is too large to be whole, and say so the first time."""
        if not self.automatic_windows or math.prod(input_size) <= self.most_whole_pixels:
            return
        height, width = self.automatic_windows.crop_size
        sample.set_metainfo(dict(windows=self.automatic_windows))
        if not self._said_so:
            tqdm.write(
                f"{sample.get('img_path') or 'The array'} is far larger than the training size, at "
                f"{input_size[1]}×{input_size[0]} pixels. Such images are predicted in windows of "
                f"{width}×{height}. To keep them whole, give --whole-image, or whole_image=True in Python.",
                file=sys.stderr,
            )
            self._said_so = True

    def pack(self, image: InputImage) -> dict[str, Any]:
        """Run the test pipeline, at the image's scale. This can run in another thread than `predict`."""
        return self.pipeline(image, self.scaling.of(image.path))

    def preprocess(self, packed: dict[str, Any]) -> tuple[torch.Tensor, SegDataSample]:
        """The 1×C×H×W input and its sample. Empties `packed`."""
        batch = self.model.data_preprocessor({key: [packed.pop(key)] for key in list(packed)})
        sample, size = batch["data_samples"][0], batch["inputs"].shape[2:]
        if "unpadded_shape" in sample:
            # Stock segmentors undo `img_padding_size` too.
            height, width = sample.unpadded_shape
            sample.set_metainfo(dict(img_padding_size=(0, size[1] - width, 0, size[0] - height)))
        return batch["inputs"], sample

    @contextmanager
    def _blaming_compile(self, retry: Callable[[], Any]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.is_plain or not self.model.compiled or isinstance(error, torch.OutOfMemoryError | DataError):
                raise
            # torch.compile's errors share no base class. It is at fault if the image works without it.
            self.model.compiled = False
            try:
                retry()
            finally:
                self.model.compiled = True
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(
                f"torch.compile failed ({cause}). It needs a C++ compiler, and on a GPU also Triton. "
                "Install them, or leave out --compile."
            ) from error

    @property
    def _plain_maps(self) -> list[str]:
        return ["total", "confidence", *self.added_maps]

    @torch.no_grad()
    def blocks(
        self, image: Any, sample: SegDataSample, keep_logits: bool, block_rows: int | None
    ) -> Iterator[Band]:
        """The fields of a prediction, this many rows at a time. `image` is preprocessed, or a LazyInput."""
        plain = functools.partial(plain_blocks, self.model, self._plain_maps)
        predict = plain if self.is_plain else self.model.predict_blocks
        with self._blaming_compile(lambda: next(predict(image, sample, False, 1))):
            yield from predict(image, sample, keep_logits, block_rows)

    @torch.no_grad()
    def predict(self, packed: dict[str, Any], keep_logits: bool = False) -> SegDataSample:
        """Predict on what `pack` returned, and empty that dict to free its memory."""
        mask, size = packed.pop("mask", None), packed["inputs"].shape[1:]
        self.choose_windows(packed["data_samples"], size)
        with wrap_memory_errors(packed["data_samples"].get("img_path") or "The array"):
            (image, sample), settings = self.preprocess(packed), self.model.test_cfg
            if not self.is_plain:
                with self._blaming_compile(lambda: self.model.predict(image, [sample], keep_logits=False)):
                    sample = self.model.predict(image, [sample], keep_logits=keep_logits)[0]
            elif "windows" in sample or (settings.mode == "slide" and settings.get("blend")):
                set_fields(sample, next(self.blocks(image, sample, keep_logits, None))[1])
            else:
                sample = self.model.predict(image, [sample])[0]
                set_fields(sample, plain_fields(sample, self._plain_maps))
        if mask is not None:
            sample.gt_sem_seg = mask
        return sample


def load_model(config: str | Path, checkpoint: str | Path, device: str | None, any_kind: bool = False) -> Any:
    """Like mmseg's `init_model`, but refuses a checkpoint that does not fit, and downloads nothing.

    With `any_kind`, the model may also be a plain segmentor, or our depth estimator.
    """
    loaded = LoadedModel.load(config, checkpoint, device)
    if not (any_kind or isinstance(loaded.model, UncertaintyEncoderDecoder)):
        raise ConfigError(f"{config} gives no entropy maps. Run `mmseg-vbll fit` on it.")
    # mmseg's `inference_model` reads these.
    loaded.model.cfg, loaded.model.dataset_meta = loaded.cfg, loaded.data.meta
    return loaded.model
