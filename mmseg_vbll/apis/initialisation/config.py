"""Turn `init`'s choices into a config's text, and into a summary for the user."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from mmseg_vbll.apis.initialisation.backbones import Backbone
from mmseg_vbll.apis.initialisation.bands import MAX_RESIZED_BANDS, summarise_format
from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.fitting.bayesian_config import SEGFORMER_HEADS
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.models.backbones.frozen import frozen_model_settings
from mmseg_vbll.models.segmentors.base import CONFIG_VERSION
from mmseg_vbll.models.windows import LEAST_SIDE

_LINE_WIDTH = 110
_MIN_WINDOW = 512
_OF_ONE_SPLIT = ("data_prefix", "split", "drafts", "exclude", "only", "holdout", "joined")


@dataclass(frozen=True)
class _Hardware:
    """What the model and the schedule are sized by."""

    max_crop: int
    batch_size: int
    epochs: int
    min_steps: int
    max_steps: int
    workers: int
    head_channels: int
    validations: int


# A CPU's run should end within about an hour.
_HARDWARE = dict(
    cpu=_Hardware(256, 4, epochs=8, min_steps=400, max_steps=2000, workers=0, head_channels=128, validations=2),
    gpu=_Hardware(
        512, 8, epochs=100, min_steps=2000, max_steps=160_000, workers=4, head_channels=256, validations=10
    ),
)


class _Code(str):
    """Source text that is written unquoted. As a dict's key, it becomes the first argument of `dict(…)`."""


def _quoted(text: str) -> str:
    # mmengine would expand {{…}} even inside a string.
    escaped = repr("'\"" + text)[4:-1].replace("\\'", "'").replace('"', '\\"').replace("{", "\\x7b")
    return f'"{escaped}"'


def _as_source(value: Any, indent: int = 0) -> str:
    """Format a value as Python source, for a line with this `indent`. Long dicts and lists are wrapped."""
    if isinstance(value, str):
        return value if isinstance(value, _Code) else _quoted(value)
    if not isinstance(value, dict | list):
        return repr(value)
    if isinstance(value, dict):
        opening, closing = "dict(", ")"
        parts = [
            key if isinstance(key, _Code) else f"{key}={_as_source(item, indent + 4)}"
            for key, item in value.items()
        ]
    else:
        opening, closing, parts = "[", "]", [_as_source(item, indent + 4) for item in value]
    line = ", ".join(parts)
    if "\n" not in line and indent + len(line) + 25 <= _LINE_WIDTH:
        return opening + line + closing
    lines = [f"{part}," for part in parts]
    if isinstance(value, list) and not any(isinstance(item, dict | _Code) for item in value):
        per_line = max(1, (_LINE_WIDTH - indent - 4) // (max(map(len, lines)) + 1))
        lines = [" ".join(lines[first : first + per_line]) for first in range(0, len(lines), per_line)]
    body = "".join(f"{' ' * (indent + 4)}{line}\n" for line in lines)
    return f"{opening}\n{body}{' ' * indent}{closing}"


@dataclass(frozen=True)
class Plan:
    """All of `init`'s choices.

    Attributes:
        metainfo: the `classes`, `palette` and `background`.
        datasets: the settings of 'train', and of 'val' and 'test' if there are those, without `metainfo`.
        sizes: the training images' heights and widths.
    """

    options: InitOptions
    metainfo: dict[str, Any]
    datasets: dict[str, dict[str, Any]]
    sizes: Sequence[Sequence[int]]
    image_format: ImageFormat
    backbone: Backbone

    @property
    def _hardware(self) -> _Hardware:
        return _HARDWARE[self.options.hardware]

    @cached_property
    def _sizes(self) -> list[list[float]]:
        """The training images' heights and widths, after --scale."""
        return [[self.options.scale * side for side in size] for size in self.sizes]

    @cached_property
    def crop(self) -> tuple[int, int]:
        """The training crops' height and width."""
        if side := self.backbone.fixed_size or self.options.crop:
            return side, side
        typical = np.median(self._sizes, axis=0) // LEAST_SIDE * LEAST_SIDE
        height, width = typical.clip(LEAST_SIDE, self._hardware.max_crop).astype(int).tolist()
        return height, width

    @cached_property
    def steps(self) -> int:
        hardware = self._hardware
        crops_per_epoch = np.maximum(np.prod(self._sizes, axis=1) / np.prod(self.crop), 1).sum()
        enough = round(hardware.epochs * crops_per_epoch / hardware.batch_size, -2)
        return self.options.steps or int(np.clip(enough, hardware.min_steps, hardware.max_steps))

    def _dataset_values(self) -> dict[str, Any]:
        """Return `dataset`, with the settings that all splits have, and each split's own."""
        train, palette = self.datasets["train"], self.metainfo["palette"]
        shared = {
            key: value
            for key, value in train.items()
            if key not in _OF_ONE_SPLIT and all(own.get(key) == value for own in self.datasets.values())
        }
        values: dict[str, Any] = {}
        for name, own in self.datasets.items():
            pipeline = _Code("train_pipeline" if name == "train" else "test_pipeline")
            rest = {key: value for key, value in own.items() if key not in shared}
            values[name] = {_Code("dataset"): None, **rest, "pipeline": pipeline}
        val = _Code("val_dataloader")
        values["test"] = {val: None, "dataset": values["test"]} if "test" in values else val
        if shared.get("mask_values") == palette:
            shared["mask_values"] = _Code("palette")
        metainfo = self.metainfo | dict(classes=_Code("classes"), palette=_Code("palette"))
        return dict(val=None) | values | dict(dataset=shared | dict(metainfo=metainfo))

    def _pipeline_values(self) -> dict[str, Any]:
        image_format, scale = self.image_format, self.options.scale
        loader = {name: value for name, value in vars(image_format).items() if value != getattr(ImageFormat, name)}
        if "value_range" in loader:
            loader["value_range"] = tuple(loader["value_range"])
        if not np.isfinite(loader.get("no_data", 0)):
            loader["no_data"] = _Code(f'float("{loader["no_data"]}")')
        resize = [] if scale == 1 else [dict(type="Resize", scale_factor=scale)]
        scales = tuple(round(scale * factor, 4) for factor in (0.8, 1.0, 1.25))
        rescale = (
            f'dict(type="RandomChoice", transforms=[[dict(type="Resize", scale_factor=f)] for f in {scales}])'
        )
        flip = dict(type="RandomFlip", prob=0.5, direction="vertical")
        # Larger shifts would black out the dim objects of a microscope's image.
        colour_jitter = dict(type="PhotoMetricDistortion", brightness_delta=16)
        return dict(
            load_image=dict(type="LoadScaledImage", **loader),
            test_pipeline=[_Code("load_image"), *resize, dict(type="LoadAnnotations"), dict(type="PackSegInputs")],
            rescale=flip if len(image_format.mean) > MAX_RESIZED_BANDS else _Code(rescale),
            jitter=dict(type="RandomBandJitter") if image_format.mean else colour_jitter,
        )

    def _preprocessor(self) -> dict[str, Any]:
        settings: dict[str, Any] = dict(type="SegDataPreProcessor", size=_Code("crop_size"))
        if not self.image_format.mean:
            settings |= dict(bgr_to_rgb=True, mean=self.backbone.mean, std=self.backbone.std)
        if self.backbone.fixed_size:
            settings["test_cfg"] = dict(size=_Code("crop_size"))
        return settings

    def _model_values(self) -> dict[str, Any]:
        backbone, variant = self.backbone, self.options.head
        # |D| near three million works well on CamVid, and is what the default gives on Cityscapes.
        effective_pixels = int(min(max(round(3e6 / len(self._sizes), -3), 1000), 10_000))
        common = dict(num_classes=_Code("len(classes)"), effective_pixels=effective_pixels)
        if backbone.frozen_source:
            count = len(self.metainfo["classes"])
            settings = frozen_model_settings(backbone.frozen_source, self._sizes, count, self.image_format)
            return settings | dict(head=settings["decode_head"] | dict(variant=variant, **common))
        head = dict(
            type=SEGFORMER_HEADS[variant],
            in_channels=backbone.channels,
            in_index=list(range(len(backbone.channels))),
            channels=self._hardware.head_channels,
            norm_cfg=dict(type="SyncBN"),
        )
        # The stem's RGB weights are adapted to the bands as they load.
        stem = dict(in_channels=len(self.image_format.mean)) if self.image_format.mean else {}
        window = backbone.fixed_size or max(_MIN_WINDOW, *self.crop)
        test_cfg = dict(mode="slide", crop_size=(window, window), stride=(window * 3 // 4,) * 2)
        return dict(backbone=backbone.settings | stem, head=head | common, scorers=[], test_cfg=test_cfg)

    def config_source(self) -> str:
        """Fill in config.py.in."""
        values = dict(
            crop=self.crop,
            steps=self.steps,
            classes=self.metainfo["classes"],
            palette=self.metainfo["palette"],
            **self._dataset_values(),
            **self._pipeline_values(),
            batch_size=self._hardware.batch_size,
            workers=self._hardware.workers,
            config_version=CONFIG_VERSION,
            preprocessor=self._preprocessor(),
            **self._model_values(),
            backbone_rate=0.1 if self.backbone.pretrained else 1.0,
            val_interval=max(self.steps // self._hardware.validations, 1),
            save_interval=max(self.steps // 10, 1),
            log_interval=min(max(self.steps // 20, 1), 50),
            seed=self.options.seed,
        )
        lines = []
        for line in Path(__file__).with_name("config.py.in").read_text(encoding="utf-8").splitlines(keepends=True):
            indent = len(line) - len(line.lstrip(" "))
            sources = {name: _as_source(value, indent) for name, value in values.items() if f"${name}" in line}
            lines.append(Template(line).substitute(sources))
        return "".join(lines)

    def summary(self) -> dict[str, str]:
        """Describe the choices for the images and the model by subject, with the flags that change them."""
        options, (height, width), lines = self.options, self.crop, summarise_format(self.image_format)
        lines["model"] = f"{options.head} (--head) on {self.backbone.description} (--backbone)"
        if self.backbone.frozen_source:
            return lines | dict(scale=f"{options.scale:g} (--scale). `fit` chooses the rest by cross-validation")
        lines["schedule"] = (
            f"{self.steps:,} steps (--steps) of {self._hardware.batch_size} crops of {width}×{height} (--crop) "
            f"at scale {options.scale:g} (--scale), for a {options.hardware.upper()} (--hardware)"
        )
        return lines
