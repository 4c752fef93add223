"""The choices that `init` has made, as values for the config template and as a summary for the user."""

from dataclasses import dataclass
from typing import Any

from mmseg_vbll.apis.initialisation import bands
from mmseg_vbll.apis.initialisation.backbones import Backbone
from mmseg_vbll.apis.initialisation.classes import Classes
from mmseg_vbll.apis.initialisation.exports import ExportClasses, ExportLayout
from mmseg_vbll.apis.initialisation.layout import Layout
from mmseg_vbll.apis.initialisation.schedule import Schedule
from mmseg_vbll.apis.initialisation.source import Code
from mmseg_vbll.fitting.bayesian_config import SEGFORMER_HEADS
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.models.frozen_settings import frozen_model_settings
from mmseg_vbll.models.segmentors.base import CONFIG_VERSION

_WINDOW = 512


@dataclass(frozen=True)
class Plan:
    """`holdout` is set if validation images are held out of the training folder. `sizes` are after scaling.

    For each of the layout's splits, `excluded` has the images to leave out, and `drafts` the folders to join.
    """

    layout: Layout | ExportLayout
    holdout: dict[str, Any]
    classes: Classes | ExportClasses
    background: int | None
    image_format: ImageFormat
    mask_orientation: str | None
    backbone: Backbone
    variant: str
    scale: float
    schedule: Schedule
    hardware: str
    sizes: list[list[float]]
    seed: int
    excluded: dict[str, list[str]]
    drafts: dict[str, list[str]]

    def _dataset(self) -> dict[str, Any]:
        metainfo = dict(
            metainfo=dict(classes=Code("classes"), palette=Code("palette"), background=self.background)
        )
        # Without `mask_values`, an export's dataset would go by names.
        values = self.classes.settings(always=isinstance(self.layout, ExportLayout))
        turned = dict(mask_orientation=self.mask_orientation) if self.mask_orientation else {}
        # Drafts are joined by these names, so that `classes` can still be renamed.
        names = dict(export_names=self.classes.names) if any(self.drafts.values()) else {}
        return self.layout.settings() | metainfo | names | values | turned

    def _split(self, split: str) -> dict[str, Any]:
        own = split if split in self.layout.splits else "train"
        settings: dict[str, Any] = {Code("dataset"): None, **self.layout.split_settings(own)}
        settings |= {
            key: lists[own]
            for key, lists in dict(drafts=self.drafts, exclude=self.excluded).items()
            if lists.get(own)
        }
        if self.holdout and split != "test":
            settings["holdout"] = dict(part=split) | self.holdout
        return settings | dict(pipeline=Code("train_pipeline" if split == "train" else "test_pipeline"))

    def _model(self) -> dict[str, Any]:
        # |D| near three million works well on CamVid, and is what the default gives on Cityscapes.
        effective_pixels = int(min(max(round(3e6 / len(self.sizes), -3), 1000), 10_000))
        common = dict(num_classes=Code("len(classes)"), effective_pixels=effective_pixels)
        backbone = self.backbone
        if backbone.frozen_source:
            settings = frozen_model_settings(
                backbone.frozen_source, self.sizes, len(self.classes.names), self.image_format
            )
            return settings | dict(head=settings["decode_head"] | dict(variant=self.variant, **common))
        head = dict(
            type=SEGFORMER_HEADS[self.variant],
            in_channels=backbone.channels,
            in_index=list(range(len(backbone.channels))),
            channels=256 if self.hardware == "gpu" else 128,
            norm_cfg=dict(type="SyncBN"),
        )
        window = backbone.fixed_size or max(_WINDOW, *self.schedule.crop)
        test_cfg = dict(mode="slide", crop_size=(window, window), stride=(window * 3 // 4,) * 2)
        return dict(
            backbone=bands.with_stem(backbone.settings, self.image_format),
            head=head | common,
            scorers=[],
            test_cfg=test_cfg,
        )

    def template_values(self) -> dict[str, Any]:
        backbone, schedule, steps = self.backbone, self.schedule, self.schedule.steps
        resize = [dict(type="Resize", scale_factor=self.scale)] * (self.scale != 1)
        padded = dict(test_cfg=dict(size=Code("crop_size"))) if backbone.fixed_size else {}
        own_test = {Code("val_dataloader"): None, "dataset": self._split("test")}
        return dict(
            crop=schedule.crop,
            steps=steps,
            classes=self.classes.names,
            palette=self.classes.palette,
            dataset=self._dataset(),
            load_image=bands.loader_settings(self.image_format),
            test_pipeline=[Code("load_image"), *resize, dict(type="LoadAnnotations"), dict(type="PackSegInputs")],
            **bands.augmentations(self.image_format, self.scale),
            batch_size=schedule.batch_size,
            workers=4 if self.hardware == "gpu" else 0,
            train=self._split("train"),
            val=self._split("val"),
            test=own_test if "test" in self.layout.splits else Code("val_dataloader"),
            config_version=CONFIG_VERSION,
            preprocessor=dict(
                type="SegDataPreProcessor",
                size=Code("crop_size"),
                **({} if self.image_format.mean else dict(bgr_to_rgb=True, mean=backbone.mean, std=backbone.std)),
                **padded,
            ),
            **self._model(),
            backbone_rate=0.1 if backbone.pretrained else 1.0,
            val_interval=max(steps // (10 if self.hardware == "gpu" else 2), 1),
            save_interval=max(steps // 10, 1),
            log_interval=min(max(steps // 20, 1), 50),
            seed=self.seed,
        )

    def summary(self, notes: dict[str, str]) -> dict[str, str]:
        """Describe each choice by subject, with the flags that change it."""
        lines, (height, width) = self.layout.summary(), self.schedule.crop
        lines.setdefault("val", "held out of train, by name (--val-share, --seed)")
        lines.setdefault("test", "the same as val")
        lines = {key: lines[key] for key in ("format", "train", "val", "test") if key in lines}
        if self.holdout.get("copies") or "cut_at" in self.holdout:
            lines["val"] += ". Copies of an image stay together"
        if folders := [f"{folder} ({split})" for split, own in self.drafts.items() for folder in own]:
            lines["drafts"] = f"{', '.join(folders)}, joined by class name"
        lines |= self.classes.summary() | notes
        lines |= bands.summary(self.image_format)
        lines["model"] = f"{self.variant} (--head) on {self.backbone.description} (--backbone)"
        if self.backbone.frozen_source:
            return lines | dict(scale=f"{self.scale:g} (--scale). `fit` chooses the rest by cross-validation")
        lines["schedule"] = (
            f"{self.schedule.steps:,} steps (--steps) of {self.schedule.batch_size} crops "
            f"of {width}×{height} (--crop) at scale {self.scale:g} (--scale), "
            f"for a {self.hardware.upper()} (--hardware)"
        )
        return lines
