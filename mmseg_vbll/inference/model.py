"""A trained model with its config and options: what takes an image from its file to `predict_blocks`."""

import functools
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from mmengine import Config

from mmseg_vbll.datasets.object_shapes import cleaning_of_config
from mmseg_vbll.datasets.provenance import META_KEY, trained_format
from mmseg_vbll.decisions import background_of
from mmseg_vbll.errors import ConfigError, format_list
from mmseg_vbll.inference.class_names import dataset_meta_of
from mmseg_vbll.inference.config_masks import mask_spec_of
from mmseg_vbll.inference.failures import wrap_compile_errors, wrap_memory_errors
from mmseg_vbll.inference.loading import build_trained_model, choose_device, read_checkpoint, read_config
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.inference.pipeline import ImagePipeline, is_stock_preprocessor
from mmseg_vbll.inference.plain import PlainModel
from mmseg_vbll.inference.scaling import Scaling
from mmseg_vbll.inference.sources import ImageSource, open_image
from mmseg_vbll.inference.tiling import Tiling
from mmseg_vbll.io.decoded_image import DecodedImage
from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.log import logger
from mmseg_vbll.models import UncertaintyDepthEstimator, UncertaintyEncoderDecoder
from mmseg_vbll.models.blocks import BlockModel, TensorBlock, predict_blocks
from mmseg_vbll.models.windows import NetworkInput, WindowPlan
from mmseg_vbll.objects.settings import OBJECTS_KEY, UNKNOWN, Cleaning, ObjectSpec, learned_cleaning, object_labels

# An image with more pixels, before or after scaling, is large. The default maps of this many take 100 MB.
_LARGE_PIXELS = 2**22
_DEPTH_MAPS = ("depth", "aleatoric_std", "epistemic_std")


class LoadedModel:
    """Predict with `open_image`, `prepare` and `predict_blocks`. The first two may run in another thread.

    Args:
        model: a Bayesian, depth or plain segmentor that holds its weights and is on its device.
        cfg: the config that it was built from.
        meta: its checkpoint's `meta`.
        checkpoint: that checkpoint's name, for messages.

    Attributes:
        dataset_meta: mmseg's, with `classes` and `palette`. Empty for depth.
        is_plain: whether it has no Bayesian head.
        added_maps: those of the options' `maps` that it would not give anyway.
        objects: which objects the options ask for, if any.
    """

    def __init__(
        self,
        model: Any,
        cfg: Config,
        meta: Mapping[str, Any],
        options: PredictOptions | None = None,
        checkpoint: object = "The checkpoint",
    ) -> None:
        self.model, self.cfg, self.meta = model, cfg, meta
        self.options = options = options or PredictOptions()
        is_depth = isinstance(model, UncertaintyDepthEstimator)
        self.is_plain = not (is_depth or isinstance(model, UncertaintyEncoderDecoder))
        self.pipeline = ImagePipeline(cfg, options)
        scale_record = meta.get(META_KEY, {}).get("scale")
        self.scaling = Scaling(scale_record, options.scale, self.pipeline.fixes_size, options.native_size)
        # NYU's classes are kinds of room, which a depth model does not predict.
        self.dataset_meta = {} if is_depth else dataset_meta_of(cfg, meta, max(model.num_classes, 2), checkpoint)
        self.classes = [str(name) for name in self.dataset_meta.get("classes", ())]
        self.image_format = trained_format(meta, cfg, checkpoint, self.pipeline.image_format, options.reading())
        if not self.is_plain:
            model.bfloat16, model.compiled = model.bfloat16 or options.bfloat16, model.compiled or options.compiled
        elif options.bfloat16 or options.compiled:
            raise ConfigError(f"{cfg.filename} is a plain model. For --bfloat16 or --compile, `fit` it first.")
        self.added_maps = self._add_maps()
        self._predictor: BlockModel = PlainModel(model, self.added_maps) if self.is_plain else model
        # Runs and rules of a checkpoint that has no record were made with mmseg's equal weights.
        self.tiling = Tiling(self._predictor, options, cfg.filename, blend=bool(scale_record))
        self.objects = self._object_spec(checkpoint) if isinstance(options.objects, list) else None

    @classmethod
    def load(
        cls,
        config: str | Path | Config,
        checkpoint: str | Path,
        device: str | None = None,
        options: PredictOptions | None = None,
    ) -> "LoadedModel":
        """Build a config's model with a checkpoint's weights."""
        cfg = config if isinstance(config, Config) else read_config(config)
        saved = read_checkpoint(checkpoint)
        model = build_trained_model(cfg, saved["state_dict"], checkpoint).to(choose_device(device))
        return cls(model, cfg, saved["meta"], options, checkpoint)

    def _add_maps(self) -> list[str]:
        if isinstance(self.model, UncertaintyEncoderDecoder):
            default = self.model.map_names()
            self.model.add_maps(self.options.maps)
        else:
            default = ["total", "confidence"] if self.is_plain else list(_DEPTH_MAPS)
            offered = [*default, "max_logit"] if self.is_plain and self.model.out_channels > 1 else default
            if lacking := [name for name in self.options.maps if name not in offered]:
                fix = " `mmseg-vbll fit` adds the others." if self.is_plain else ""
                raise ConfigError(
                    f"{self.cfg.filename} gives no `{lacking[0]}` map. Choose from {', '.join(offered)}.{fix}"
                )
        return sorted({*self.options.maps} - {*default})

    @property
    def background(self) -> int | None:
        """The class that the model states as its background, or else the likely one."""
        zero = self.meta.get(META_KEY, {}).get("labels", {}).get("0")
        return self.dataset_meta.get("background", background_of(self.classes, zero))

    def _object_spec(self, checkpoint: object) -> ObjectSpec:
        if not self.classes:
            raise ConfigError(f"{self.cfg.filename} predicts depth, not classes. Leave out --objects.")
        labels = object_labels(cast(list, self.options.objects), self.classes, self.background)
        if len(self.classes) in labels and (self.is_plain or UNKNOWN not in self.model.map_names()):
            raise ConfigError(
                f"{checkpoint} has no `unknown` map to find such objects in. `mmseg-vbll fit` with validation "
                "images adds it."
            )
        learned = learned_cleaning(self.meta.get(OBJECTS_KEY) or cleaning_of_config(self.cfg, len(self.classes)))
        if unseen := [name for label, name in enumerate(self.classes) if label in labels and label not in learned]:
            logger.warning(
                f"No whole training mask has shown what objects of {format_list(unseen)} look like, so they get "
                "the default settings. Look at them, and set --smoothing and --least-size to suit."
            )
        return ObjectSpec(self.classes, {k: learned.get(k, Cleaning()) for k in labels}, self.options.cleaning())

    def zoom(self, source: ImageSource) -> float:
        """How many times as wide things are in this image as they were in the training images."""
        shrinking, sides = math.prod(self.scaling.of(source.path)), self.scaling.record.get("sides")
        if self.pipeline.fixes_size and sides:
            shrinking *= math.prod(sides[1]) / math.prod(source.size)
        return 1 / math.sqrt(shrinking)

    @functools.cached_property
    def masks(self) -> MaskSpec:
        """What its masks' values mean. Only this needs the config's dataset to be buildable."""
        return mask_spec_of(self.cfg, self.dataset_meta, self.meta)

    def hash_with_weights(self, settings: object) -> str:
        digest = hashlib.sha256(json.dumps(settings, default=str).encode())
        for values in self.model.state_dict().values():
            digest.update(values.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    @functools.cached_property
    def id(self) -> str:
        """A hash of the weights and of all that changes the labels or the scores. A rule is tied to it."""
        steps = [{key: step[key] for key in step if key != "picture_bands"} for step in self.pipeline.steps]
        options = replace(self.options, scale=self.scaling.setting, maps=(), picture_bands=None, compiled=False)
        given = {
            name: value for name, value in options.given().items() if name not in ("objects", *options.cleaning())
        }
        settings = json.dumps([self.cfg.model, steps, given], default=str)
        # As floats, since the command line gives 4095.0 where a program gives 4095.
        return self.hash_with_weights(json.loads(settings, parse_int=float))

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _most_small_pixels(self, path: Path | None) -> float:
        return _LARGE_PIXELS / max(math.prod(self.scaling.of(path)), 1)

    @property
    def _runs_by_window(self) -> bool:
        return self.pipeline.only_loads and is_stock_preprocessor(self.model.data_preprocessor)

    def open_image(self, image: Path | DecodedImage, by_window: bool = False) -> ImageSource:
        """With `by_window`, a large TIFF is not decoded whole unless the test pipeline needs that."""
        by_window = by_window and self._runs_by_window
        most_decoded = self._most_small_pixels(image) if by_window and isinstance(image, Path) else math.inf
        return open_image(image, self.image_format, self.pipeline.custom_loader, most_decoded)

    def prepare(self, source: ImageSource, in_blocks: bool = False) -> tuple[NetworkInput, WindowPlan]:
        """The network's input and its plan. With `in_blocks`, a large image's results come in several blocks."""
        is_large = math.prod(source.size) > self._most_small_pixels(source.path)
        by_window = is_large and self._runs_by_window
        run = self.pipeline.run_by_window if by_window else self.pipeline.run_whole
        image, plan = run(source, self.scaling.of(source.path), self.model.data_preprocessor)
        source.free(keep_raster=by_window)
        plan = self.tiling.with_windows(plan, image.size, source.name)
        return image, self.tiling.with_blocks(plan) if is_large and in_blocks else plan

    def predict_blocks(
        self, source: ImageSource, image: NetworkInput, plan: WindowPlan, keep_logits: bool = False
    ) -> Iterator[TensorBlock]:
        """`image` and `plan` are what `prepare` gave for `source`."""
        blocks = functools.partial(predict_blocks, self._predictor, image, plan, keep_logits)
        with wrap_memory_errors(source.name), wrap_compile_errors(self.model, lambda: next(blocks())):
            yield from blocks()
